"""The layers that can run in INT8, found by what they are and never by their names."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.edit import constant_of, operands
from boxforge.graph.half import WEIGHTED, feeding_weighted_layers
from boxforge.spec import ALL_THRESHOLDS, PROPOSALS, VALID_SIZE

_NOT_PIXELS = frozenset([VALID_SIZE, PROPOSALS, *ALL_THRESHOLDS])  # a part of a model has others

MOVES = frozenset(["Concat", "MaxPool", "Resize", "Split", "Slice"])
"""These only move values about, so what goes in and what comes out share one scale."""


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[:2] == (self.groups, 1)

    @property
    def keeps_size(self) -> bool:
        """Whether it is a convolution that mixes all channels, and whose map is as large after."""
        get = self.node.attributes.get_ints
        sides, steps = self.weights.shape[2:], {*get("strides", (1,)), *get("dilations", (1,))}
        padded = [2 * pad + 1 for pad in get("pads", (0,) * 4)] == [*sides, *sides]
        return self.is_conv and padded and steps == {1} and self.groups == 1

    @property
    def axis(self) -> int:
        """The axis of its weights that runs over its outputs."""
        return 0 if self.is_conv or self.node.attributes.get_int("transB") else 1

    @property
    def weights(self) -> NDArray[Any]:
        return np.asarray(constant_of(self.node.inputs[1]))

    @property
    def matrix(self) -> NDArray[Any]:
        """Its weights as [outputs, inputs]."""
        return self.weights.T if self.axis else self.weights.reshape(len(self.weights), -1)

    @property
    def bias(self) -> NDArray[Any] | None:
        return constant_of(self.node.inputs[2]) if len(self.node.inputs) > 2 else None

    def as_weights(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(matrix.T) if self.axis else matrix.reshape(self.weights.shape)


def weighted_layers(graph: ir.Graph) -> list[Layer]:
    """Every layer that pixels flow through and that multiplies them by a constant matrix."""
    from_pixels, layers = {value for value in graph.inputs if value.name not in _NOT_PIXELS}, []
    for node in graph:
        if node.op_type != "Shape" and not from_pixels.isdisjoint(node.inputs):
            from_pixels.update(node.outputs)
            if node.op_type in WEIGHTED and is_plain(node):
                layers.append(Layer(node))
    return layers


def last_layers(graph: ir.Graph, layers: list[Layer]) -> set[Layer]:
    """Those whose outputs are decoded. One scale cannot serve both boxes and scores."""
    before_weights = feeding_weighted_layers(graph)
    return {layer for layer in layers if before_weights.isdisjoint(layer.output.consumers())}


def moved_values(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node in `MOVES` that are data, not sizes."""
    return operands(node) if node.op_type == "Concat" else operands(node)[:1]


def is_plain(node: ir.Node) -> bool:
    weights, *bias = map(constant_of, operands(node)[1:])
    if weights is None or any(part is None or part.ndim != 1 for part in bias):
        return False
    if node.op_type == "Gemm":
        factors = (node.attributes.get_float(name, 1) for name in ("alpha", "beta"))
        return not node.attributes.get_int("transA") and set(factors) == {1}
    return (node.op_type, weights.ndim) in (("Conv", 4), ("MatMul", 2))


def find_silus(graph: ir.Graph) -> list[ir.Node]:
    """The product in each `x * sigmoid(x)` that alone follows a convolution."""
    outputs = (node.outputs[0] for node in graph if node.op_type == "Conv")
    users = ({user.op_type: user for user in x.consumers()} for x in outputs if len(x.uses()) == 2)
    pairs = (
        (by_type["Sigmoid"], by_type["Mul"])
        for by_type in users
        if by_type.keys() == {"Sigmoid", "Mul"}
    )
    return [product for gate, product in pairs if product.inputs[1] is gate.outputs[0]]
