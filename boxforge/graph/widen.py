"""Move nodes of an FP16 graph to FP32, for an executor that cannot run them as they are."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from boxforge.graph.edit import add_constant, constant_of, operands, tidy
from boxforge.graph.half import FLOAT, HALF, WEIGHTED

_QDQ = ("QuantizeLinear", "DequantizeLinear")


def simulate_half(model: ir.Model) -> None:
    """Make a CPU round and overflow as a GPU does: FP32 arithmetic, and each result in FP16.

    Left alone, ONNX Runtime keeps FP32 from one FP16 node to the next. A GPU does that only within
    a fused kernel, so this errs on the side of too much rounding.
    """
    _widen(model, lambda node, widened: True, round_between=True)


def widen_quantization(model: ir.Model) -> None:
    """Give every Q/DQ pair FP32 scales, which all versions of TensorRT take on all GPUs.

    What follows a DQ is FP32 too, up to the next Q or the next layer that is not quantized, so that
    no cast keeps an INT8 layer from fusing with its activation.
    """

    def choose(node: ir.Node, widened: list[ir.Node]) -> bool:
        if node.op_type in WEIGHTED:
            return any(source.op_type == "DequantizeLinear" for source in widened)
        return node.op_type in _QDQ or bool(widened)

    _widen(model, choose, round_between=False)


def _widen(
    model: ir.Model, choose: Callable[[ir.Node, list[ir.Node]], bool], round_between: bool
) -> None:
    """`choose` is given each FP16 node, and those of its predecessors that are widened already."""
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)  # for the types
    graph = model.graph
    chosen: set[ir.Node] = set()
    for node in graph:
        if _can_widen(node) and choose(node, [n for n in node.predecessors() if n in chosen]):
            chosen.add(node)

    in_float: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node not in chosen:
            continue
        for at, value in enumerate(node.inputs):
            if value is not None and value.dtype == HALF:
                if value not in in_float:
                    in_float[value] = _cast(graph, value, FLOAT)
                node.replace_input_with(at, in_float[value])
        for result in (value for value in node.outputs if value.dtype == HALF):
            readers = [use for use in result.uses() if round_between or use.node not in chosen]
            result.type = ir.TensorType(FLOAT)
            rounded = _cast(graph, result, HALF)
            for reader, at in readers:
                reader.replace_input_with(at, rounded)
    graph.sort()
    tidy(model)


def _can_widen(node: ir.Node) -> bool:
    """A Cast states its own type, and our operators choose their own arithmetic."""
    if node.domain or node.op_type == "Cast":
        return False
    keeps_type = any(value.dtype == HALF and value.is_graph_output() for value in node.outputs)
    return not keeps_type and any(value.dtype == HALF for value in operands(node))


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    name = f"{value.name}/as_{dtype.short_name()}"
    if (array := constant_of(value)) is not None:
        return add_constant(graph, name, np.asarray(array, dtype.numpy()))
    result = ir.val(name, dtype, value.shape)
    graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[result]))
    return result
