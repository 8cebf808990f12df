"""Even out the channels of each tensor, which must share one scale, without changing the model.

A channel can be divided by any gain in the convolutions that make it and multiplied by it in those
that read it, so long as only sums, pools, ReLUs and the like lie between.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from boxforge.calib.observe import Array, Extremes
from boxforge.graph.edit import add_constant, operands
from boxforge.graph.int8.layers import Layer

_LARGEST_GAIN = 32  # a channel that is all but silent here may not be elsewhere
_KEEPS_GAINS = frozenset(["Relu", "LeakyRelu", "MaxPool", "Resize", "Add"])


def equalise(model: ir.Model, layers: list[Layer], extremes: Mapping[str, Extremes]) -> bool:
    """Whether anything could be equalised."""
    changed = False
    convolutions = {
        layer.node: layer for layer in layers if layer.is_conv and layer.bias is not None
    }
    done: set[ir.Value] = set()
    for start in convolutions.values():
        if start.output in done:
            continue
        values, closed = _tied_to(start.output, convolutions)
        done |= values
        if not closed:
            continue
        makers = [layer for layer in convolutions.values() if layer.output in values]
        readers = [layer for layer in convolutions.values() if layer.input in values]
        changed = True
        gains = _gains(readers, [extremes[str(layer.input.name)] for layer in readers])
        for layer in makers:
            _replace(layer, 1, layer.weights / gains[:, None, None, None])
            _replace(layer, 2, layer.bias / gains)
        for layer in readers:
            by_group = gains.reshape(layer.groups, -1).repeat(
                len(layer.weights) // layer.groups, axis=0
            )
            _replace(layer, 1, layer.weights * by_group[:, :, None, None])
    common.RemoveUnusedNodesPass()(model)
    return changed


def _tied_to(start: ir.Value, convolutions: Mapping[ir.Node, Layer]) -> tuple[set[ir.Value], bool]:
    """The tensors that must take the same gains, and whether only convolutions bound them."""
    values, waiting, closed = {start}, [start], True
    while waiting:
        value = waiting.pop()
        for node in (value.producer(), *value.consumers()):
            if node is not None and node.op_type in _KEEPS_GAINS:
                data = operands(node) if node.op_type == "Add" else operands(node)[:1]
                fresh = {*data, node.outputs[0]} - values
                values |= fresh
                waiting += fresh
            elif node is None or (node not in convolutions and node.op_type != "Shape"):
                closed = False
    channels = {len(layer.weights) for layer in convolutions.values() if layer.output in values}
    return values, closed and len(channels) == 1


def _gains(readers: list[Layer], inputs: list[Extremes]) -> Array:
    reach = np.max(
        [
            np.maximum(-seen.low, seen.high) / max(-seen.low.min(), seen.high.max(), 1e-9)
            for seen in inputs
        ],
        axis=0,
    )
    reach = np.maximum(reach, 1 / _LARGEST_GAIN)
    # A depthwise reader has a scale for each channel and takes any gain for free. In any other,
    # the unevenness moves into the weights, so it is split between the two.
    free = all(layer.is_depthwise for layer in readers)
    return np.asarray(reach ** (1.0 if free else 0.5), np.float32)


def _replace(layer: Layer, index: int, array: Array) -> None:
    assert layer.node.graph is not None
    layer.node.replace_input_with(
        index, add_constant(layer.node.graph, f"{layer.name}.{index}", array)
    )
