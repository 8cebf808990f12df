"""What TensorRT-RTX compiles, by the benchmark's count. Counts, unlike times, can be judged."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks.engine_plan import TARGETS, Counts, compiled_layers, ours
from boxforge.kernels import tensorrt
from boxforge.kernels.nms import LogitNms
from tests.graph.networks import Network

pytestmark = pytest.mark.skipif(tensorrt.module_name() != tensorrt.RTX, reason="needs TensorRT-RTX")


def test_a_kernel_is_charged_its_activations_and_not_its_weights():
    net = Network(0, channels=16)
    net.input.shape, net.input.dtype = ir.Shape([1, 16, 20, 30]), ir.DataType.FLOAT16
    model = net.finish(net.op("Conv", net.input, np.ones((24, 16, 3, 3), np.float16)))
    model.graph.outputs[0].dtype = ir.DataType.FLOAT16
    weighted = [layer.bytes for layer in compiled_layers(model) if layer.has_weights]
    assert weighted == [2 * (16 * 20 * 30 + 24 * 18 * 28)]


def test_yolov5n_copies_neither_its_images_nor_its_logits(yolov5n):
    model = ours(yolov5n, "fp16")
    assert model.graph[-1].op_type == LogitNms.name
    first, *_, nms = layers = compiled_layers(model)
    assert first.has_weights
    logits, boxes = 2 * 256 * (80**2 + 40**2 + 20**2), 25200 * 4 * 4
    assert math.isclose(nms.bytes, logits + boxes, rel_tol=0.01)
    assert Counts.of(layers).kernels <= TARGETS["yolov5n"].kernels
    assert Counts.of(layers).without_weights < 16  # 34 with none of the rewrites
