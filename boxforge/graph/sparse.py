"""On a CPU, run a head's last layers only around the cells on its shortlist.

The file computes every channel of every cell, and then gathers the few cells that can pass. Only
the channels that tell which those are need to be dense. The rest are computed on rows,
[batch, cells, channels], and a 3x3 convolution asks the layer before it for the neighbours too.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import append, constant_of, operands, tidy
from boxforge.graph.int8.layers import Layer, find_silus, is_plain
from boxforge.graph.operators import SHORTLIST


def gather_before_convolving(model: ir.Model, *, planar: bool = False) -> None:
    """`planar` suits OpenVINO: the dense channels stay a convolution, and no 4-D map is turned."""
    graph = model.graph
    for node in list(graph):
        if _gathers_shortlist(node) and (head := _Head.ending_in(graph, node, planar)):
            head.rewrite()
    graph.sort()
    tidy(model)


def _gathers_shortlist(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 2:
        return False
    maker = operands(node)[1].producer()
    while maker is not None and maker.op_type == "Reshape":
        maker = operands(maker)[0].producer()
    return maker is not None and maker.op_type == SHORTLIST


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type != "Shape"]


def _convolution(value: ir.Value) -> Layer | None:
    """The one that makes `value`, if it mixes all channels and keeps the map's size."""
    node = value.producer()
    if node is None or node.op_type != "Conv" or not is_plain(node):
        return None
    return Layer(node) if Layer(node).keeps_size else None


class _Head:
    def __init__(
        self, graph: ir.Graph, cells: ir.Node, telling: ir.Node, layers: list[Layer], planar: bool
    ) -> None:
        self._op, self._planar = partial(append, graph), planar
        self._gather, self._telling, self._layers = cells, telling, layers
        self._silus = {product.outputs[0] for product in find_silus(graph)}
        self._flat = operands(cells)[0]
        self._maps = [layer.output for layer in layers]
        """Those that will no longer be computed."""
        self._base = layers[0].input
        while (before := self._only_source(self._base)) is not None:
            self._base = before  # its size is theirs, and it stays

    @classmethod
    def ending_in(cls, graph: ir.Graph, gather: ir.Node, planar: bool) -> "_Head | None":
        """Convolutions, maybe joined, flattened, and gathered once by cell and once by channel."""
        flat = operands(gather)[0]
        flatten, others = flat.producer(), [node for node in _readers(flat) if node is not gather]
        if flatten is None or flatten.op_type != "Reshape" or len(others) != 1:
            return None
        telling, raw = others[0], operands(flatten)[0]
        if telling.op_type != "Gather" or telling.attributes.get_int("axis") != 1:
            return None
        joins = (join := raw.producer()) and join.op_type == "Concat"
        parts = operands(join) if join and joins and join.attributes.get_int("axis") == 1 else [raw]
        layers = [layer for part in parts if (layer := _convolution(part))]
        pointwise = all(layer.weights.shape[2:] == (1, 1) for layer in layers)
        alone = all(len(_readers(value)) == 1 for value in (raw, *parts))
        if len(layers) < len(parts) or not (pointwise and alone):
            return None
        return cls(graph, gather, telling, layers, planar)

    def rewrite(self) -> None:
        op, cells = self._op, operands(self._gather)[1]
        channels = np.asarray(constant_of(self._telling.inputs[1]))
        assert (np.diff(channels) > 0).all()
        dense, sparse, start = [], [], 0
        for layer in self._layers:
            count = len(layer.weights)
            told, start = (
                channels[(channels >= start) & (channels < start + count)] - start,
                start + count,
            )
            if len(told) == count:
                self._maps.remove(layer.output)
                dense.append(op("Reshape", layer.output, [0, 0, -1]))
                sparse.append(op("Gather", dense[-1], cells, axis=2))
                continue
            if len(told) and self._planar:
                bias = None if layer.bias is None else layer.bias[told]
                channels_only = op("Conv", layer.input, layer.weights[told], bias)
                dense.append(op("Reshape", channels_only, [0, 0, -1]))
                rows = op("Gather", self._table(layer.input), cells, axis=1)
            elif len(told):
                every = self._table(layer.input)
                dense.append(self._columns(self._product(every, layer, told)))
                rows = op("Gather", every, cells, axis=1)
            else:
                rows = self._rows(layer.input, cells)
            sparse.append(self._columns(self._product(rows, layer)))
        bound = op("Concat", *dense, axis=1) if dense[1:] else dense[0]
        self._telling.outputs[0].replace_all_uses_with(bound)
        self._gather.outputs[0].replace_all_uses_with(op("Concat", *sparse, axis=1))

        # Whoever asked one of the old maps for its height or width asks one that stays.
        flatten = self._flat.producer()
        assert flatten is not None
        stand_ins = dict.fromkeys([operands(flatten)[0], *self._maps], self._base)
        for old, new in (stand_ins | {self._flat: bound}).items():
            for node in old.consumers():
                axes = range(4)[node.attributes.get_int("start") : node.attributes.get_int("end")]
                if node.op_type == "Shape" and 1 not in axes:
                    node.replace_input_with(0, new)

    def _only_source(self, value: ir.Value) -> ir.Value | None:
        """The input of the convolution and activation that make `value` for one reader alone."""
        node = value.producer()
        if node is None or len(_readers(value)) != 1:
            return None
        simple = node.op_type in ("Relu", "LeakyRelu") and len(_readers(operands(node)[0])) == 1
        layer = _convolution(operands(node)[0]) if simple or value in self._silus else None
        return layer.input if layer else None

    def _rows(self, value: ir.Value, cells: ir.Value) -> ir.Value:
        op, activation = self._op, value.producer()
        if activation is None or self._only_source(value) is None:
            return op("Gather", self._table(value), cells, axis=1)
        layer = _convolution(operands(activation)[0])
        assert layer is not None
        self._maps += [value, layer.output]
        linear = self._product(self._patches(layer, cells), layer)
        if value in self._silus:
            return op("Mul", linear, op("Sigmoid", linear))
        slope = activation.attributes.get_float(
            "alpha", 0.01 if activation.op_type != "Relu" else 0
        )
        return op("LeakyRelu", linear, alpha=slope)

    def _patches(self, layer: Layer, cells: ir.Value) -> ir.Value:
        """[batch, cells, kernel * channels]. Each neighbour is computed once."""
        op, sides = self._op, layer.weights.shape[2:]
        if sides == (1, 1):
            return self._rows(layer.input, cells)
        height, width = (op("Shape", self._base, start=axis, end=axis + 1) for axis in (2, 3))
        down, across = np.indices(sides).reshape(2, -1) - np.array(sides)[:, None] // 2
        column = op("Unsqueeze", cells, [1])
        y, x = (
            op("Add", op("Div", column, width), down),
            op("Add", op("Mod", column, width), across),
        )
        within = [
            op("And", op("GreaterOrEqual", place, [0]), op("Less", place, side))
            for place, side in ((y, height), (x, width))
        ]
        area = op("Mul", height, width)  # also the place of all that lies outside the map
        places = op("Where", op("And", *within), op("Add", op("Mul", y, width), x), area)

        listed, length = op("Reshape", places, [-1]), op("Add", area, [1])
        marks = op("ScatterElements", op("Expand", [0], length), listed, op("Add", listed, [1]))
        wanted = op("Squeeze", op("NonZero", op("Slice", marks, [0], area)), [0])
        count = op("Shape", wanted)
        numbers = op("Range", 0, op("Squeeze", count), 1)
        slots = op("ScatterElements", op("Expand", count, length), wanted, numbers)
        padded = op("Pad", self._rows(layer.input, wanted), [0, 0, 0, 0, 1, 0])
        return op("Reshape", op("Gather", padded, op("Gather", slots, places), axis=1), [0, 0, -1])

    def _table(self, value: ir.Value) -> ir.Value:
        """Every cell's row."""
        if self._planar:
            return self._columns(self._op("Reshape", value, [0, 0, -1]))
        pixels = self._op("Transpose", value, perm=(0, 2, 3, 1))
        size = self._op("Shape", value, start=1, end=2)
        return self._op("Reshape", pixels, self._op("Concat", [0, -1], size, axis=0))

    def _product(self, rows: ir.Value, layer: Layer, outputs: Any = slice(None)) -> ir.Value:
        matrix = layer.weights.transpose(0, 2, 3, 1).reshape(len(layer.weights), -1)
        product = self._op("MatMul", rows, np.ascontiguousarray(matrix[outputs].T))
        return product if layer.bias is None else self._op("Add", product, layer.bias[outputs])

    def _columns(self, rows: ir.Value) -> ir.Value:
        return self._op("Transpose", rows, perm=(0, 2, 1))
