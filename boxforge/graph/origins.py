"""Follow values back through the nodes that only move them, to a head's last convolutions.

Exporters spell the same decoding in many ways, so no pattern of nodes is matched. Each output of
those convolutions gets a number instead, and the numbers are moved as the graph moves the values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.edit import constant_of, operands, shape_for_one
from boxforge.graph.fold import run_node

Numbers = NDArray[Any]
"""The shape of a value, for one image."""

_RESHAPES = frozenset(["Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"])
_MOVES = _RESHAPES | {"Concat", "Gather", "Slice", "Split", "Transpose"}


class Planes(NamedTuple):
    """Whole channels of one convolution, each with its cells in order."""

    conv: ir.Node
    channels: NDArray[Any]


class Origins:
    def __init__(self, graph: ir.Graph, convs: Sequence[ir.Node]) -> None:
        """Every side but the batch size must be known."""
        self._convs, self._starts = convs, [0]
        self.copies: dict[ir.Value, Numbers] = {}
        """The values that hold outputs of the convolutions, unchanged."""
        self.sigmoids: dict[ir.Value, list[Numbers]] = {}
        """The values that are a product of the sigmoids of such outputs, with each factor."""
        for conv in convs:
            shape, start = shape_for_one(conv.outputs[0]) or (), self._starts[-1]
            self._starts.append(start + math.prod(shape))
            numbers = np.arange(start, self._starts[-1], dtype=np.int32)
            self.copies[conv.outputs[0]] = numbers.reshape(shape)
        for node in graph:
            self._follow(node)

    def owners(self, numbers: Numbers) -> NDArray[Any]:
        """For each number, the index of its convolution."""
        return np.searchsorted(self._starts, numbers, side="right") - 1

    def planes(self, numbers: Numbers) -> Planes | None:
        """What `numbers` are in the order of memory, if they are whole channels."""
        owner = int(self.owners(numbers.flat[0]))
        conv, start, end = self._convs[owner], *self._starts[owner : owner + 2]
        cells = math.prod(self.copies[conv.outputs[0]].shape[2:])
        if numbers.size % cells or numbers.min() < start or numbers.max() >= end:
            return None
        rows = numbers.reshape(-1, cells) - start
        channels = rows[:, 0] // cells
        whole = np.array_equal(rows, channels[:, None] * cells + np.arange(cells))
        return Planes(conv, channels) if whole else None

    def _follow(self, node: ir.Node) -> None:
        data = operands(node) if node.op_type in ("Concat", "Mul") else operands(node)[:1]
        if not data or not all(_keeps_images_apart(data[0], value) for value in node.outputs):
            return
        if all(value in self.copies for value in data):
            if node.op_type == "Sigmoid":
                self.sigmoids[node.outputs[0]] = [self.copies[data[0]]]
            elif moved := _move(node, {value: self.copies[value] for value in data}):
                self.copies.update(zip(node.outputs, moved, strict=True))
        elif all(value in self.sigmoids for value in data):
            factors = [self.sigmoids[value] for value in data]
            if node.op_type == "Mul":
                self.sigmoids[node.outputs[0]] = list(np.broadcast_arrays(*factors[0], *factors[1]))
            elif len(set(map(len, factors))) == 1:
                by_factor = zip(*factors, strict=True)
                moves = [_move(node, dict(zip(data, each, strict=True))) for each in by_factor]
                if all(moves):
                    for index, value in enumerate(node.outputs):
                        self.sigmoids[value] = [moved[index] for moved in moves]


def _keeps_images_apart(source: ir.Value, result: ir.Value) -> bool:
    if not (source.shape and result.shape and shape_for_one(result)):
        return False
    before, after = source.shape[0], result.shape[0]
    return before == after or not (isinstance(before, int) or isinstance(after, int))


def _move(node: ir.Node, data: dict[ir.Value, Numbers]) -> list[Numbers]:
    """The numbers of each output. There are none if the node does more than move them."""
    settings = [value for value in operands(node) if value not in data]
    shapes, first = (
        [shape_for_one(value) or () for value in node.outputs],
        next(iter(data.values())),
    )
    if node.op_type == "Cast" and node.attributes.get_int("to") != ir.DataType.FLOAT:
        return []
    if node.op_type in _RESHAPES:
        return [first.reshape(shapes[0])] if first.size == math.prod(shapes[0]) else []
    if node.op_type not in _MOVES or any(value.const_value is None for value in settings):
        return []
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) % first.ndim == 0:
        return []
    if node.op_type == "Slice" and settings[3:] and np.asarray(constant_of(settings[3])).min() < 0:
        return []  # it could reverse the batch
    moved = run_node(node, data)
    return moved if [each.shape for each in moved] == shapes else []
