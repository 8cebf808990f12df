"""Keep arithmetic on sizes in integers. BF16 holds whole numbers exactly only up to 256."""

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import add_constant, constant_of, copy_node, operands, tidy

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_EXACT = frozenset(["Add", "Sub", "Mul", "Concat"])
_RESHAPES = frozenset(["Reshape", "Squeeze", "Unsqueeze"])


def keep_sizes_whole(model: ir.Model) -> None:
    """torch scales a map's size in floating point, even by a whole factor. Types must be known."""
    graph = model.graph
    for cast in _casts_to_integers(graph):
        if (whole := _in_integers(graph, operands(cast)[0])) is not None:
            cast.replace_input_with(0, whole)
    graph.sort()
    tidy(model)


def has_float_sizes(graph: ir.Graph) -> bool:
    """Whether any size or index is still computed in floating point."""
    scales = (node.inputs[2] for node in graph if node.op_type == "Resize" and node.inputs[2:])
    return bool(_casts_to_integers(graph)) or any(s and s.const_value is None for s in scales)


def _casts_to_integers(graph: ir.Graph) -> list[ir.Node]:
    casts = (n for n in graph if n.op_type == "Cast" and n.attributes.get_int("to") in _INTEGERS)
    return [node for node in casts if operands(node)[0].dtype == ir.DataType.FLOAT]


def _in_integers(graph: ir.Graph, value: ir.Value) -> ir.Value | None:
    """The same value as int64, if every step to it is exact in integers."""
    if (array := constant_of(value)) is not None:
        return None if (array % 1).any() else add_constant(graph, "whole", array.astype(np.int64))
    if (node := value.producer()) is None:
        return None
    first, *others = operands(node)
    if node.op_type == "Cast":
        return first if first.dtype == ir.DataType.INT64 else None
    if node.op_type in ("Floor", "Ceil"):
        return _in_integers(graph, first)
    if node.op_type not in _EXACT | _RESHAPES:
        return None
    data, rest = ([first], others) if node.op_type in _RESHAPES else ([first, *others], [])
    inputs = [_in_integers(graph, each) for each in data]
    if None in inputs:
        return None
    whole = copy_node(graph, node, *inputs, *rest)
    whole.type = ir.TensorType(ir.DataType.INT64)
    return whole
