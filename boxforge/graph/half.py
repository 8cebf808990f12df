"""Put the network in FP16, and leave in FP32 whatever FP16 would damage.

A node goes to FP16 if pixels flow through it on their way to a weighted layer. Masks and position
codes, which do not come from pixels, therefore stay FP32, as does all decoding after the last
weighted layer and all that leads only to a region's coordinates. So does a value that may outgrow
FP16, from the square or the huge constant that starts it to the division or the softmax that brings
it back.
"""

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import add_constant, constant_of, operands, tidy
from boxforge.kernels.table import REGION_OPERATORS

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
WEIGHTED = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"])

_GROWS = frozenset(["Pow", "Exp", "CumSum", "ReduceSum", "ReduceSumSquare", "ReduceProd"])
_NEEDS_FP32 = _GROWS | {"LayerNormalization", "InstanceNormalization", "GroupNormalization"}
_NEEDS_FP32 |= {"ReduceL2", "LpNormalization", "Cast", "GridSample"}
_BOUNDED = frozenset(["Softmax", "Sigmoid", "Tanh", "Sin", "Cos", "LayerNormalization"])
_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).tiny)
_BOX_MATRIX = 16  # values
_MASKED = -30_000.0  # as good as minus infinity to a softmax, with room to add a logit


def convert_to_half(model: ir.Model, *, half_input: bool) -> None:
    """Types must have been inferred. The first input is the pixels; outputs keep their types."""
    graph = model.graph
    before_weights = feeding_weighted_layers(graph)
    floats = {value for node in graph for value in operands(node) if value.dtype == FLOAT}
    from_pixels, wide = {graph.inputs[0]}, set[ir.Value]()
    casts = _Casts(graph)
    if half_input:
        graph.inputs[0].type = ir.TensorType(HALF)

    for node in list(graph):
        data = {at: value for at, value in _data_inputs(node) if value in floats}
        results = [value for value in node.outputs if value.dtype == FLOAT]
        if not from_pixels.isdisjoint(data.values()):
            from_pixels.update(results)
            half = node in before_weights and node.op_type not in _NEEDS_FP32 and not _scales(node)
        else:
            half = False
        risky = [value for value in data.values() if value in wide or _overflows(value, node)]
        if half and _adds_mask(node) and len(risky) == 1 and risky[0] not in from_pixels:
            data = {at: casts.saturated(v) if v in risky else v for at, v in data.items()}
        elif risky or _squares(node) or node.op_type in _GROWS:
            half = half and node.op_type in WEIGHTED and all(v.const_value is None for v in risky)
            normalises = node.op_type == "Div" and node.inputs[0] not in risky
            if not (half or normalises or node.op_type in _BOUNDED):
                wide.update(results)
        half = half and not any(value.is_graph_output() for value in results)

        dtype = HALF if half else FLOAT
        for at, value in data.items():
            node.replace_input_with(at, casts.to(value, dtype))
        for value in results:
            value.type = ir.TensorType(dtype)
    graph.sort()
    tidy(model)


class _Casts:
    """Converts each value at most once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._made: dict[tuple[ir.Value, object], ir.Value] = {}

    def to(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._made:
            name = f"{value.name}/{dtype.short_name()}"
            if (array := constant_of(value)) is not None:
                made = add_constant(self._graph, name, array.astype(dtype.numpy()))
            else:
                made = ir.val(name, dtype, value.shape)
                self._graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[made]))
            self._made[value, dtype] = made
        return self._made[value, dtype]

    def saturated(self, mask: ir.Value) -> ir.Value:
        if (mask, _MASKED) not in self._made:
            floor = add_constant(self._graph, "masked", np.array(_MASKED, np.float32))
            made = ir.val(f"{mask.name}/saturated", FLOAT, mask.shape)
            self._graph.append(ir.node("Max", [mask, floor], outputs=[made]))
            self._made[mask, _MASKED] = made
        return self._made[mask, _MASKED]


def _data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    inputs = enumerate(node.inputs)
    return [(at, value) for at, value in inputs if value is not None and _is_data(node, at)]


def _is_data(node: ir.Node, at: int) -> bool:
    """Resize's scales and the coordinates of regions are FP32 whatever the data is."""
    return at == 0 if node.op_type == "Resize" else at > 0 or node.op_type not in REGION_OPERATORS


def is_layer(node: ir.Node) -> bool:
    """Whether it is a weighted layer. A product with a tiny matrix converts or moves boxes."""
    constants = (constant_of(value) for value in operands(node)[:2])
    tiny = any(array is not None and array.size <= _BOX_MATRIX for array in constants)
    return node.op_type in WEIGHTED and not (tiny and node.op_type in ("MatMul", "Einsum"))


def feeding_weighted_layers(graph: ir.Graph) -> set[ir.Node]:
    """The weighted layers, and the nodes whose values flow into one."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        results = (value for value in node.outputs if value.dtype in (FLOAT, None))
        uses = (use for value in results for use in value.uses())
        if is_layer(node) or any(use.node in found and _is_data(*use) for use in uses):
            found.add(node)
    return found


def _overflows(value: ir.Value, node: ir.Node) -> bool:
    """A constant too large for FP16; or an epsilon too small, unlike a weight that is near zero."""
    array = constant_of(value)
    if array is None or not array.size:
        return False
    largest = max(array.max(), -array.min())
    return bool(largest > _LARGEST or (node.op_type not in WEIGHTED and 0 < largest < _SMALLEST))


def _squares(node: ir.Node) -> bool:
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _scales(node: ir.Node) -> bool:
    """TensorRT 10's parser makes a Gemm's factors FP32, whatever the type of its product."""
    factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    return node.op_type == "Gemm" and any(factor != 1 for factor in factors)


def _adds_mask(node: ir.Node) -> bool:
    return node.op_type == "Add" and all(n.op_type == "Softmax" for n in node.successors())
