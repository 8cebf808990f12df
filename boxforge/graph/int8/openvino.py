"""OpenVINO's pattern for the CPU's plan: uint8 Q/DQ on each layer's input, and integer weights.

Sums and joins read the rounded tensor too, so that OpenVINO can fuse the activation and the
rounding into the convolution before them. Every tensor that is rounded here is also rounded in
ONNX Runtime's pattern, on which the plan was judged, but for the image itself.
"""

import onnx_ir as ir

from boxforge.graph.edit import operands, tidy
from boxforge.graph.int8.cpu import integer_region, round_to_uint8, use_integer_weights
from boxforge.graph.int8.layers import weighted_layers
from boxforge.graph.int8.pairs import constants
from boxforge.graph.int8.plan import Plan


def quantize_for_openvino(model: ir.Model, plan: Plan) -> None:
    """`model` may be one stage, which holds only some of the plan's layers."""
    graph = model.graph
    layers = [layer for layer in weighted_layers(graph) if layer.name in plan.layers]
    on_integers = integer_region(graph, layers).nodes
    for value in dict.fromkeys(layer.input for layer in layers):
        bounds = plan.ranges[str(value.name)]
        uses: list[tuple[ir.Node, int]] = [use for use in value.uses() if use.node in on_integers]
        if (pool := value.producer()) and pool.op_type == "MaxPool" and uses == list(value.uses()):
            value, uses = operands(pool)[0], [(pool, 0)]  # the maximum is the same either way
        round_to_uint8(graph, value, bounds, uses)
    for layer in layers:
        weights = plan.layers[layer.name]
        if layer.bias is not None:
            layer.node.replace_input_with(2, *constants(graph, layer.name, bias=weights.bias))
        use_integer_weights(graph, layer, weights)
    graph.sort()
    tidy(model)
