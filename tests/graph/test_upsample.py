from functools import partial

import numpy as np
import pytest

from boxforge.graph.upsample import convolve_before_upsampling
from tests.graph.networks import Network


def joined(net, channels=5, factor=2, by_size=False, first=True, mode="nearest", **attributes):
    linear = net.conv(net.input, 4, channels, strides=[factor] * 2)
    coarse = net.op("Mul", linear, net.op("Sigmoid", linear))
    if by_size:
        leading, sides = net.op("Shape", coarse, end=2), net.op("Shape", net.input, start=2)
        settings = None, net.op("Concat", leading, sides, axis=0)
    else:
        settings = (np.float32([1, 1, factor, factor]),)
    parts = net.op("Resize", coarse, None, *settings, mode=mode, **attributes), net.input
    return net.op("Concat", *(parts if first else parts[::-1]), axis=1)


@pytest.mark.parametrize("seed", range(30))
def test_the_joined_map_is_never_made(seed):
    net = Network(seed)
    channels, factor, readers = map(int, net.random.integers([1, 2, 1], [9, 4, 3]))
    by_size, first, bias, together = net.random.random(4) < 0.5
    torchs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    source = joined(net, channels, factor, by_size, first, **(torchs if seed % 2 else {}))
    results = [net.conv(source, channels + 4, 3 + n, bias=bias) for n in range(readers)]
    net.rewritten(partial(convolve_before_upsampling, together=together), *results)
    resizes = [node for node in net.graph if node.op_type == "Resize"]
    expected = [["Slice"] * readers] if together and readers > 1 else [["Add"]] * readers
    assert [[user.op_type for user in node.successors()] for node in resizes] == expected


@pytest.mark.parametrize(
    "settings",
    [{"side": 3}, {"strides": [2, 2]}, {"int8": True}, {"group": 3, "inputs": 3}],
    ids=str,
)
def test_only_a_float_1x1_convolution_is_moved(settings):
    net = Network(0)
    result = net.conv(joined(net), **{"inputs": 9, "outputs": 3, **settings})
    assert "Concat" in net.rewritten(convolve_before_upsampling, result)


def test_a_joined_map_that_something_else_reads_stays():
    net = Network(0)
    source = joined(net)
    left = net.rewritten(convolve_before_upsampling, net.conv(source, 9, 3), source)
    assert (left.count("Concat"), left.count("Conv")) == (1, 2)
