"""Make new convolutions from parts of a convolution's weights, whether or not they are in Q/DQ."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.edit import add_constant, constant_of, copy_node, operands

Change = Callable[[NDArray[Any]], NDArray[Any]]
QDQ = ("QuantizeLinear", "DequantizeLinear")


def weights_of(node: ir.Node | None) -> NDArray[Any] | None:
    """The weights of a 2-D convolution in one group, or None if `node` cannot be taken apart."""
    if node is None or node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
        return None
    weights, *bias = map(_stored, operands(node)[1:])
    whole = weights is not None and weights.ndim == 4 and all(part is not None for part in bias)
    return weights if whole else None


def with_outputs(graph: ir.Graph, conv: ir.Node, channels: Sequence[int]) -> ir.Value:
    """Add a copy of `conv` that computes only these channels. Sort the graph afterwards."""

    def take(array: NDArray[Any]) -> NDArray[Any]:
        return array[list(channels)]

    source, *parameters = operands(conv)
    return copy_node(graph, conv, source, *(changed(graph, p, take, take) for p in parameters))


def changed(
    graph: ir.Graph, parameter: ir.Value, change: Change, change_scales: Change = np.asarray
) -> ir.Value:
    """Add a changed copy of weights or of a bias, with any Q/DQ that it comes through."""
    if (array := constant_of(parameter)) is not None:
        return add_constant(graph, str(parameter.name), np.ascontiguousarray(change(array)))
    node = parameter.producer()
    assert node is not None
    source, *grid = operands(node)
    grid = [changed(graph, g, change_scales) if _is_list(g) else g for g in grid]
    return copy_node(graph, node, changed(graph, source, change, change_scales), *grid)


def _stored(parameter: ir.Value) -> NDArray[Any] | None:
    """The constant behind a parameter. Its Q/DQ must have one scale, or one for each output."""
    node = parameter.producer()
    if node is None or node.op_type not in QDQ:
        return constant_of(parameter)
    source, *grid = operands(node)
    if any(part.const_value is None for part in grid):
        return None
    by_output = not _is_list(grid[0]) or node.attributes.get_int("axis", 1) == 0
    return _stored(source) if by_output else None


def _is_list(constant: ir.Value) -> bool:
    return np.asarray(constant_of(constant)).size > 1
