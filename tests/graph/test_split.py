import numpy as np
import onnx_ir as ir
import pytest

from boxforge.graph.edit import add_constant
from boxforge.graph.split import split_convolutions
from tests.graph.networks import Network

ACTIVATIONS = [
    lambda op, x: x,
    lambda op, x: op("LeakyRelu", x, alpha=0.1),
    lambda op, x: op("Mul", x, op("Sigmoid", x)),
    lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
    lambda op, x: op("Clip", x, None, np.float32(0.5)),
]


def split(net, source, sizes=None, count=2, axis=1):
    if sizes is None:
        node = ir.node("Split", [source], {"axis": axis, "num_outputs": count}, num_outputs=count)
    else:
        inputs = [source, add_constant(net.graph, "sizes", sizes)]
        node = ir.node("Split", inputs, {"axis": axis}, num_outputs=len(sizes))
    net.graph.append(node)
    return node.outputs


@pytest.mark.parametrize("seed", range(30))
def test_each_part_gets_a_convolution_of_its_own(seed):
    net = Network(seed)
    sizes, side = (
        net.random.integers(3, 7, net.random.integers(2, 4)),
        int(net.random.choice([1, 3])),
    )
    bias, int8, even = net.random.random(3) < 0.5
    linear = net.conv(net.input, 4, sizes.sum(), side, bias, int8)
    active = ACTIVATIONS[seed % len(ACTIVATIONS)](net.op, linear)
    left = net.rewritten(
        split_convolutions, *split(net, active, None if even else sizes, len(sizes))
    )
    assert (left.count("Split"), left.count("Conv")) == (0, len(sizes))


def test_the_parts_keep_their_names_for_the_int8_plan():
    net = Network(0)
    parts = split(net, net.conv(net.input, 4, 6))
    model, names = net.finish(*parts), [part.name for part in parts]
    split_convolutions(model)
    assert [node.outputs[0].name for node in model.graph if node.op_type == "Conv"] == names


@pytest.mark.parametrize("case", ["shared", "rows", "groups", "softmax", "gains", "residual"])
def test_a_split_that_is_more_than_a_choice_of_weights_stays(case):
    net = Network(0)
    x = net.conv(net.input, 2, 4, group=2) if case == "groups" else net.conv(net.input, 4, 4)
    if case == "softmax":
        x = net.op("Softmax", x, axis=1)
    elif case == "gains":
        x = net.op("Mul", x, np.arange(4, dtype=np.float32).reshape(4, 1, 1))
    elif case == "residual":
        x = net.op("Add", x, net.conv(net.input, 4, 4))
    parts = split(net, x, axis=2 if case == "rows" else 1)
    assert "Split" in net.rewritten(split_convolutions, *parts, *([x] if case == "shared" else []))
