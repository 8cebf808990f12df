"""Keep the float parts of an INT8 graph in the layout of its integer parts.

ONNX Runtime runs integer convolutions channels-last, and cancels the transposes between them. A
float step in their midst would bring the transposes back, at more cost than INT8 saves. So these
steps are restated on channels-last data, between transposes that then cancel.
Sort and tidy the graph afterwards.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from boxforge.graph.int8.layers import Layer
from boxforge.graph.int8.pairs import constants
from boxforge.graph.int8.plan import Weights

CONTRIB = "com.microsoft"
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def is_pointwise(layer: Layer) -> bool:
    """Whether it is a convolution that is a plain product of matrices on channels-last data."""
    attributes = layer.node.attributes
    moves = {*attributes.get_ints("strides", (1,))} != {1} or any(attributes.get_ints("pads", ()))
    return layer.weights.shape[2:] == (1, 1) and layer.groups == 1 and not moves


def restate_silu(graph: ir.Graph, product: ir.Node) -> None:
    source = _add(graph, "Transpose", product.inputs[0], perm=_TO_LAST)
    _replace(graph, product, _add(graph, "QuickGelu", source, domain=CONTRIB, alpha=1.0))


def restate_in_float(graph: ir.Graph, layer: Layer) -> None:
    outputs, inputs = layer.matrix.shape
    weights, bias, flat, last = constants(
        graph,
        layer.name,
        weights=layer.matrix,
        bias=np.zeros(outputs, np.float32) if layer.bias is None else layer.bias,
        flat=np.array([-1, inputs], np.int64),
        last=np.array([outputs], np.int64),
    )
    source = _add(graph, "Transpose", layer.input, perm=_TO_LAST)
    shape = _add(graph, "Concat", _add(graph, "Shape", source, end=3), last, axis=0)
    product = _add(graph, "Gemm", _add(graph, "Reshape", source, flat), weights, bias, transB=1)
    _replace(graph, layer.node, _add(graph, "Reshape", product, shape))


def restate_in_int8(graph: ir.Graph, layer: Layer, weights: Weights) -> None:
    """Its input must come from a DequantizeLinear. Its output is float, and is never rounded."""
    dequantize = layer.input.producer()
    assert dequantize is not None
    integers, scale, zero = dequantize.inputs
    matrix, scales, bias = constants(
        graph,
        layer.name,
        q=np.ascontiguousarray(weights.integers.T),
        scale=weights.scales,
        bias=weights.bias,
    )
    source = _add(graph, "Transpose", integers, perm=_TO_LAST)
    inputs = (source, matrix, scale, scales, zero, None, bias)
    _replace(graph, layer.node, _add(graph, "MatMulIntegerToFloat", *inputs, domain=CONTRIB))


def _add(
    graph: ir.Graph, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
) -> ir.Value:
    graph.append(node := ir.node(operator, inputs, attributes, domain=domain))
    return node.outputs[0]


def _replace(graph: ir.Graph, old: ir.Node, channels_last: ir.Value) -> None:
    old.outputs[0].replace_all_uses_with(_add(graph, "Transpose", channels_last, perm=_TO_FIRST))
