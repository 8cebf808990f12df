"""Our raw graph with TensorRT's stock EfficientNMS after it, in our own pipeline."""

from functools import partial

import onnx_ir as ir

from boxforge import Detector
from boxforge.graph.edit import append, tidy
from boxforge.kernels import cuda, tensorrt
from boxforge.runtime.backends.tensorrt import open_on_tensorrt
from boxforge.runtime.engine import builder
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options
from boxforge.spec import output_layout


def efficient_nms(model, batch, score=0.25):
    """Its thresholds are frozen into the engine."""
    tensorrt.load().init_libnvinfer_plugins(tensorrt.logger(), "")
    portable, spec = read_model(model)
    compiled = Compiled.choose(spec, Options(batch=batch))
    lowered = compiled.lower(portable, batch, logit_nms=False)
    graph, op = lowered.graph, partial(append, lowered.graph)
    boxes, scores = graph.outputs[0].producer().inputs[:2]
    fields = {"score_threshold": score, "iou_threshold": spec.thresholds.iou, "box_coding": 0}
    fields |= {"max_output_boxes": compiled.slots, "background_class": -1, "score_activation": 0}
    inputs = [boxes, op("Transpose", scores, perm=(0, 2, 1))]
    graph.append(nms := ir.node("EfficientNMS_TRT", inputs, fields, num_outputs=4))
    status = op("Concat", op("Sub", nms.outputs[0], nms.outputs[0]), nms.outputs[0], axis=1)
    old, graph.outputs[:] = list(graph.outputs), [*nms.outputs, status]
    graph.remove(old[0].producer(), safe=True)
    for value, before, name in zip(graph.outputs, old, output_layout(0), strict=True):
        value.name, value.type = name, before.type
    tidy(lowered)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    graph.sort()

    gpu = cuda.open_device(0)
    plan = builder.compile_plan(lowered, builder.Order(batch, gpu.index, gpu.sm, None))
    detector = Detector(model, backend="tensorrt", batch=batch)
    detector._backend = open_on_tensorrt(plan, compiled, gpu)
    return lambda frames, _: [(f.boxes, f.scores, f.class_ids) for f in detector.batch(frames)]
