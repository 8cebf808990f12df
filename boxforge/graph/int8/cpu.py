"""ONNX Runtime's fast pattern: uint8 from end to end of each run of INT8 layers.

Its integer convolution needs a quantised output, and each return to float costs a pass over memory
and a change of layout. So activations, sums and joins between INT8 layers are quantised as well.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import operands, tidy
from boxforge.graph.int8.layers import MOVES, Layer, moved_values, weighted_layers
from boxforge.graph.int8.pairs import constants, dequantize, through_integers
from boxforge.graph.int8.plan import Plan, Range

_HAVE_INTEGER_KERNELS = MOVES | {"Add", "Mul", "Relu", "LeakyRelu", "Sigmoid"}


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


def integer_region(graph: ir.Graph, layers: list[Layer]) -> Region:
    nodes = {layer.node for layer in layers}
    leading_to_one = set(nodes)
    for node in reversed(graph):
        if _data(node) and not leading_to_one.isdisjoint(node.successors()):
            leading_to_one.add(node)
    made = {layer.output for layer in layers if layer.is_conv}
    read = {layer.input for layer in layers}
    for node in graph:
        if made.isdisjoint(data := _data(node)):
            continue
        if node.op_type == "Relu":  # a zero point of 0 does its work, in the node before it
            if len(data[0].uses()) == 1:
                made ^= {data[0], node.outputs[0]}
        elif node in leading_to_one:
            nodes.add(node)
            made.update(node.outputs)
            read.update(data)
    return Region(nodes, made, read)


def quantize_for_cpu(model: ir.Model, plan: Plan) -> None:
    graph = model.graph
    layers = [layer for layer in weighted_layers(graph) if layer.name in plan.layers]
    for layer in layers:
        weights, (scale, _) = plan.layers[layer.name], input_grid(plan.ranges[str(layer.input.name)])
        zeros = np.zeros(len(weights.scales), np.int8)
        if layer.bias is not None:
            scales = weights.scales * np.float32(scale)
            bias = np.rint(weights.bias / scales).clip(-(2**30), 2**30).astype(np.int32)
            parts = constants(graph, f"{layer.name}/bias", q=bias, scale=scales, zero=zeros.astype(np.int32))
            layer.node.replace_input_with(2, dequantize(graph, *parts, axis=0))
        integers = layer.as_weights(weights.integers)
        parts = constants(graph, f"{layer.name}/weights", q=integers, scale=weights.scales, zero=zeros)
        layer.node.replace_input_with(1, dequantize(graph, *parts, axis=layer.axis))

    nodes, made, read = integer_region(graph, layers)
    for value in sorted(made | read, key=lambda value: str(value.name)):
        uses = [use for use in value.uses() if value in made or use.node in nodes]
        scale, zero = input_grid(plan.ranges[str(value.name)])
        result = through_integers(graph, value, np.array(scale, np.float32), np.array(zero, np.uint8))
        for node, index in uses:
            node.replace_input_with(index, result)
    graph.sort()
    tidy(model)


def _data(node: ir.Node) -> list[ir.Value]:
    """The tensors that `node` would read as integers; none if it has no such kernel."""
    if node.op_type not in _HAVE_INTEGER_KERNELS:
        return []
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return []
    data = moved_values(node) if node.op_type in MOVES else operands(node)
    return [] if any(value.const_value is not None for value in data) else data
