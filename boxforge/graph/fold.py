"""Compute ahead of time whatever depends only on weights and on shapes that are known."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common

from boxforge.graph.edit import add_constant, constant_of, operands, tidy
from boxforge.graph.operators import OPSET, SHORTLIST
from boxforge.graph.plugins import infer_plugin_shapes


def fold_constants(model: ir.Model, *, keep_shortlists: bool = False) -> None:
    """Fold and infer shapes in turn, since each lets the other go further."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    while True:
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        learnt = infer_plugin_shapes(model.graph)
        nodes = (n for n in model.graph if not (keep_shortlists and n.op_type == SHORTLIST))
        if not sum(_fold(model.graph, node) for node in nodes) and not learnt:
            break
        tidy(model)


def _fold(graph: ir.Graph, node: ir.Node) -> bool:
    if any(value.is_graph_output() for value in node.outputs):
        return False
    if node.op_type == "CastLike" and (dtype := operands(node)[1].dtype) is not None:
        node.op_type = "Cast"
        node.attributes["to"] = ir.AttrInt64("to", dtype)
        node.resize_inputs(1)
    if _changes_nothing(node):
        replacements = operands(node)[:1]
    elif (arrays := _evaluate(node)) is not None:
        pairs = zip(node.outputs, arrays, strict=True)
        replacements = [add_constant(graph, str(value.name), array) for value, array in pairs]
    else:
        return False
    ir.convenience.replace_all_uses_with(node.outputs, replacements)
    graph.remove(node, safe=True)
    return True


def _evaluate(node: ir.Node) -> list[NDArray[Any]] | None:
    inputs = operands(node)
    if node.op_type in ("Shape", SHORTLIST):
        if inputs[0].shape is None:
            return None
        # With the canvas fixed, a shortlist becomes every cell: a GPU wants the dense form.
        start = -1 if node.op_type == SHORTLIST else node.attributes.get_int("start")
        sides = inputs[0].shape[start : node.attributes.get_int("end")]
        if not all(isinstance(side, int) for side in sides):
            return None
        known = np.array(sides, np.int64)
        return [np.arange(known[0], dtype=np.int64) if node.op_type == SHORTLIST else known]
    has_body = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
    if node.domain or has_body or not all(value.const_value is not None for value in inputs):
        return None
    return run_node(node, {})


def run_node(node: ir.Node, given: Mapping[ir.Value, NDArray[Any]]) -> list[NDArray[Any]]:
    """The outputs of a standard node. Its inputs that are not `given` must be constants."""
    feeds = {str(value.name): given.get(value, constant_of(value)) for value in operands(node)}
    graph = onnx.helper.make_graph(
        [ir.to_proto(node)],
        "fold",
        [onnx.helper.make_empty_tensor_value_info(name) for name in feeds],
        [onnx.helper.make_empty_tensor_value_info(str(value.name)) for value in node.outputs],
    )
    return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": OPSET}).run(None, feeds)))


def _changes_nothing(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return operands(node)[0].dtype == node.attributes.get_int("to")
    if node.op_type != "Gather":
        return False
    shape, indices = operands(node)[0].shape, constant_of(node.inputs[1])
    if shape is None or indices is None or indices.ndim != 1:
        return False
    side = shape[node.attributes.get_int("axis", 0)]
    return side == len(indices) and np.array_equal(indices, np.arange(len(indices)))
