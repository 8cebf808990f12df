"""The graphs that the CPU backends run: the file's graph, rewritten for speed or for INT8."""

import cv2

from boxforge.recipe import Size
from boxforge.runtime.backends.cpu_cache import ModelBytes, cached
from boxforge.runtime.model_file import read_model

FP32_NETWORK = "network with float sizes"
"""The role of a network that BF16 would break at some sizes, which the check may not meet."""

_AVX2, _AVX512 = 11, 13  # as OpenCV numbers them
_LARGEST_FLOAT = 600 << 20  # a larger model's time is in its last layers, which nothing here helps


def graph_for_onnxruntime(source: ModelBytes, int8: bool) -> bytes:
    if len(source.content) > _LARGEST_FLOAT and not int8:
        return source.content

    def make() -> dict[str, bytes]:
        import onnx_ir as ir

        from boxforge.graph.channels import widen_narrow_channels
        from boxforge.graph.int8.cpu import quantize_for_cpu
        from boxforge.graph.int8.plan import stored_plan
        from boxforge.graph.sparse import gather_before_convolving
        from boxforge.graph.winograd import use_winograd

        model, spec = read_model(source.path, source.content)
        plan = stored_plan(model, "cpu") if int8 else None
        gather_before_convolving(model)
        if plan:
            quantize_for_cpu(model, plan)
        else:
            widen_narrow_channels(model, _block())
            use_winograd(model, spec.recipe.canvas(None))
        return {"graph": ir.to_proto(model).SerializeToString()}

    return cached(make, "onnxruntime", source.digest, int8, _block())["graph"]


def stages_for_openvino(
    source: ModelBytes, int8: bool, canvas: Size | None, dense: bool
) -> list[tuple[str, bytes]]:
    """Each stage's role and graph, for one image. With `dense`, proposals fill every slot."""

    def make() -> dict[str, bytes]:
        import onnx_ir as ir

        from boxforge.graph.byte_input import take_bytes
        from boxforge.graph.fold import fold_constants
        from boxforge.graph.int8.openvino import quantize_for_openvino
        from boxforge.graph.int8.plan import stored_plan
        from boxforge.graph.operators import attach_functions
        from boxforge.graph.sparse import gather_before_convolving
        from boxforge.graph.split import split_convolutions
        from boxforge.graph.stages import split_into_stages
        from boxforge.graph.upsample import convolve_before_upsampling
        from boxforge.graph.whole_sizes import has_float_sizes

        model, _ = read_model(source.path, source.content)
        plan = stored_plan(model, "cpu") if int8 else None
        gather_before_convolving(model, planar=True)
        for value in model.graph.inputs:
            known = {"batch": 1, **(canvas._asdict() if canvas else {})}
            value.shape = ir.Shape(known.get(str(side), side) for side in value.shape or ())
        if source.spec.recipe.is_8_bit:
            take_bytes(model, source.spec.recipe)
        if dense:
            attach_functions(model, dense=True)
        fold_constants(model, keep_shortlists=True)
        parts = {}
        for index, (role, stage) in enumerate(split_into_stages(model)):
            if plan and role == "network":
                quantize_for_openvino(stage, plan)
            if role == "network":
                split_convolutions(stage)
                convolve_before_upsampling(stage)
            name = FP32_NETWORK if role == "network" and has_float_sizes(stage.graph) else role
            parts[f"{index}.{name}"] = ir.to_proto(stage).SerializeToString()
        return parts

    parts = cached(make, "openvino", source.digest, int8, canvas, dense)
    return [(name.partition(".")[2], graph) for name, graph in parts.items()]


def _block() -> int:
    """The channels that ONNX Runtime packs together on this CPU."""
    return 16 if cv2.checkHardwareSupport(_AVX512) else 8 if cv2.checkHardwareSupport(_AVX2) else 1
