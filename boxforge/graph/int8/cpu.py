"""ONNX Runtime's fast pattern: asymmetric uint8, channels-last from end to end.

A 1x1 convolution becomes an integer product with a float result. Any other convolution must round
its output too. Sums and joins between INT8 layers work on integers, a quarter of the memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import operands, tidy
from boxforge.graph.int8 import channels_last
from boxforge.graph.int8.layers import (
    MOVES,
    Layer,
    find_silus,
    last_layers,
    moved_values,
    weighted_layers,
)
from boxforge.graph.int8.pairs import constants, dequantize, through_integers
from boxforge.graph.int8.plan import Plan, Range, Weights

_JOINS = MOVES | {"Add"}
_ACTIVATIONS = frozenset(["Relu", "LeakyRelu", "Sigmoid", "Mul", "HardSwish", "Mish", "Clip"])


def input_grid(bounds: Range) -> tuple[float, int]:
    """A scale and a zero point."""
    scale = max(bounds.high - bounds.low, 1e-4) / 255
    return scale, round(-bounds.low / scale)


class Region(NamedTuple):
    nodes: set[ir.Node]
    """Those that work on integers."""
    made: set[ir.Value]
    """The tensors that exist only as integers."""
    read: set[ir.Value]


def rounds_its_output(layer: Layer) -> bool:
    return layer.is_conv and not channels_last.is_pointwise(layer)


def is_slower_in_int8(layer: Layer) -> bool:
    """ONNX Runtime's integer kernel wastes most of each instruction on three channels."""
    return layer.is_conv and layer.groups == 1 and layer.weights.shape[1] < 4


def integer_region(graph: ir.Graph, layers: list[Layer]) -> Region:
    nodes = {layer.node for layer in layers}
    leading_to_one = set(nodes)
    for node in reversed(graph):
        if _data(node) and not leading_to_one.isdisjoint(node.successors()):
            leading_to_one.add(node)
    made = {layer.output for layer in layers if rounds_its_output(layer)}
    read = {layer.input for layer in layers}
    following_one = {layer.output for layer in layers if layer.is_conv}
    for node in graph:
        if following_one.isdisjoint(data := _data(node)):
            continue
        following_one.update(node.outputs)
        on_integers = node.op_type in _JOINS or (node.op_type == "LeakyRelu" and data[0] in made)
        if node.op_type == "Relu" and data[0] in made and len(data[0].uses()) == 1:
            made ^= {data[0], node.outputs[0]}  # a zero point of 0 does its work
        elif on_integers and node in leading_to_one:
            nodes.add(node)
            made.update(node.outputs)
            read.update(data)
    return Region(nodes, made, read)


def quantize_for_cpu(model: ir.Model, plan: Plan) -> None:
    graph, ranges = model.graph, plan.ranges
    weighted = weighted_layers(graph)
    planned = [layer for layer in weighted if layer.name in plan.layers]
    layers = [layer for layer in planned if not is_slower_in_int8(layer)]
    scales = {layer: input_grid(ranges[str(layer.input.name)])[0] for layer in layers}
    # Float layers are restated where most of the graph around them is INT8.
    others = set(weighted) - set(layers) - last_layers(graph, weighted)
    islands = set(filter(channels_last.is_pointwise, others if len(others) < len(layers) else ()))
    restated = {layer.output for layer in (*layers, *islands, *filter(is_slower_in_int8, others))}
    silus = [product for product in find_silus(graph) if product.inputs[0] in restated]
    nodes, made, read = integer_region(graph, layers)
    for value in sorted(made | read, key=lambda value: str(value.name)):
        uses = [use for use in value.uses() if value in made or use.node in nodes]
        round_to_uint8(graph, value, ranges[str(value.name)], uses)

    for layer in weighted:
        if layer in scales and channels_last.is_pointwise(layer):
            channels_last.restate_in_int8(graph, layer, plan.layers[layer.name])
        elif layer in scales:
            _use_integer_bias(graph, layer, plan.layers[layer.name], scales[layer])
            use_integer_weights(graph, layer, plan.layers[layer.name])
        elif layer in planned:
            _use_rounded_weights(graph, layer, plan.layers[layer.name])
        elif layer in islands:
            channels_last.restate_in_float(graph, layer)
    for node in filter(channels_last.is_plain_resize, [node for node in graph if node in nodes]):
        channels_last.restate_resize(graph, node)
    for product in silus:
        channels_last.restate_silu(graph, product)
    model.opset_imports[channels_last.CONTRIB] = 1
    graph.sort()
    tidy(model)


def round_to_uint8(
    graph: ir.Graph, value: ir.Value, bounds: Range, uses: Sequence[tuple[ir.Node, int]]
) -> None:
    """Give these uses of `value` its rounded form."""
    scale, zero = input_grid(bounds)
    rounded = through_integers(graph, value, np.array(scale, np.float32), np.array(zero, np.uint8))
    for node, index in uses:
        node.replace_input_with(index, rounded)


def _use_rounded_weights(graph: ir.Graph, layer: Layer, weights: Weights) -> None:
    """The layer stays in float, and computes what it does in OpenVINO's INT8."""
    matrix = layer.as_weights(weights.integers * weights.scales[:, None])
    parameters = constants(graph, layer.name, weights=matrix, bias=weights.bias)
    for index in range(1, len(operands(layer.node))):
        layer.node.replace_input_with(index, parameters[index - 1])


def use_integer_weights(graph: ir.Graph, layer: Layer, weights: Weights) -> None:
    integers, zeros = layer.as_weights(weights.integers), np.zeros(len(weights.scales), np.int8)
    parts = constants(graph, f"{layer.name}/weights", q=integers, scale=weights.scales, zero=zeros)
    layer.node.replace_input_with(1, dequantize(graph, parts, axis=layer.axis))


def _use_integer_bias(graph: ir.Graph, layer: Layer, weights: Weights, input_scale: float) -> None:
    if layer.bias is not None:
        scales = weights.scales * np.float32(input_scale)
        bias = np.rint(weights.bias / scales).clip(-(2**30), 2**30).astype(np.int32)
        zeros = np.zeros(len(scales), np.int32)
        parts = constants(graph, f"{layer.name}/bias", q=bias, scale=scales, zero=zeros)
        layer.node.replace_input_with(2, dequantize(graph, parts, axis=0))


def _data(node: ir.Node) -> list[ir.Value]:
    """The maps that a join or an activation reads. Other nodes end a run of INT8 layers."""
    if node.op_type not in _JOINS | _ACTIVATIONS:
        return []
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return []
    data = moved_values(node) if node.op_type in MOVES | {"Clip"} else operands(node)
    return [] if any(value.const_value is not None for value in data) else data
