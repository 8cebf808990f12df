"""OpenVINO's pattern for the CPU's plan: uint8 Q/DQ on each layer's input, and integer weights.

OpenVINO fuses each activation and the next layer's rounding into the convolution by itself.
"""

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import tidy
from boxforge.graph.int8.cpu import input_grid, use_integer_weights
from boxforge.graph.int8.layers import Layer
from boxforge.graph.int8.pairs import constants, through_integers
from boxforge.graph.int8.plan import Plan


def quantize_for_openvino(model: ir.Model, plan: Plan) -> None:
    """`model` may be one stage, which holds only some of the plan's layers."""
    graph = model.graph
    quantized: dict[ir.Value, ir.Value] = {}
    for layer in [Layer(node) for node in graph if node.name in plan.layers]:
        source, weights = layer.input, plan.layers[layer.name]
        if source not in quantized:
            scale, zero = input_grid(plan.ranges[str(source.name)])
            grid = np.array(scale, np.float32), np.array(zero, np.uint8)
            quantized[source] = through_integers(graph, source, *grid)
        if layer.bias is not None:
            layer.node.replace_input_with(2, *constants(graph, layer.name, bias=weights.bias))
        use_integer_weights(graph, layer, weights)
        layer.node.replace_input_with(0, quantized[source])
    graph.sort()
    tidy(model)
