import numpy as np
import onnx
import onnx_ir as ir
import pytest

from boxforge.graph.packed_input import pack_input
from boxforge.runtime.backends.onnxruntime import open_session
from tests.graph.networks import Network

READERS = {
    "convolutions": lambda net: [net.conv(net.input, 3, 5, side) for side in (1, 3)],
    "int8": lambda net: [net.conv(net.input, 3, 5, 3, int8=True)],
    "depthwise": lambda net: [net.conv(net.input, 1, 3, 3, group=3)],
    "another": lambda net: [net.conv(net.input, 3, 5), net.op("Relu", net.input)],
}


@pytest.mark.parametrize("readers", READERS)
def test_packed_images_give_what_planes_gave(readers):
    net = Network(0, channels=3)
    model, planes = net.finish(*READERS[readers](net)), net.random.random((2, 3, 6, 9), np.float32)
    expected = open_session(model, simulate=True).run(None, {"x": planes})
    pack_input(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    packed = np.pad(planes.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 1)])
    found = open_session(model, simulate=True).run(None, {"x": packed})
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    sliced = any(node.op_type == "Slice" for node in model.graph)
    assert sliced == (readers in ("depthwise", "another"))
