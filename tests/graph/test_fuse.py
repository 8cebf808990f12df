import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from boxforge.graph.fuse import fuse_into_convolutions

SHAPES = {"x": (1, 4, 4, 4), "w": (4, 4, 1, 1), "v": (4,), "channel": (4, 1, 1), "scalar": ()}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Conv (x, w)  y = BatchNormalization <epsilon = 0.01> (a, v, v, v, v)", ["Conv"]),
        ("a = Conv (x, w, v)  b = Mul (channel, a)  y = Add (b, scalar)", ["Conv"]),
        ("a = Conv (x, w)  y = Mul (a, v)", ["Conv", "Mul"]),  # v runs along the width
        ("a = Conv (x, w)  b = Mul (a, channel)  y = Add (a, b)", ["Conv", "Mul", "Add"]),
        ("a = Conv (x, w)  b = Mul (a, channel)  y = Conv (b, w)", ["Conv", "Conv"]),
    ],
)
def test_only_a_scale_or_shift_by_channel_is_fused(body, left):
    random = np.random.default_rng(0)
    arrays = {name: np.float32(random.uniform(0.5, 2, shape)) for name, shape in SHAPES.items()}
    feeds = {"x": arrays.pop("x")}
    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> '
        f"g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{{body}}}"
    )
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(a, name) for name, a in arrays.items()
    )
    (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    fuse_into_convolutions(model := ir.from_proto(proto))
    assert [node.op_type for node in model.graph] == left
    (fused,) = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)
    np.testing.assert_allclose(fused, expected, rtol=1e-5)
