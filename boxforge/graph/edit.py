"""The small edits from which passes are made."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    """The content of an initializer, or None for a value that is computed."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    """Add an initializer, under `name` or a free name like it."""
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array), name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def append(
    graph: ir.Graph, operator: str, *inputs: Any, domain: str = "", **attributes: Any
) -> ir.Value:
    """Add a node, and give its output. Numbers become constants. Sort the graph afterwards."""
    values = [
        each
        if isinstance(each, ir.Value | None)
        else add_constant(graph, f"constant {len(graph.initializers)}", np.asarray(each))
        for each in inputs
    ]
    graph.append(node := ir.node(operator, values, attributes, domain=domain))
    return node.outputs[0]


def copy_node(graph: ir.Graph, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
    """Add a node like this one on other inputs, and give its output. Sort the graph afterwards."""
    copy = ir.node(node.op_type, inputs, dict(node.attributes), domain=node.domain)
    graph.append(copy)
    copy.name = f"{node.name}/{copy.name}"
    copy.outputs[0].type = node.outputs[0].type
    return copy.outputs[0]


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the readers of `old`, and its name, by which an INT8 plan knows it."""
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, less the optional ones that it leaves out."""
    return [value for value in node.inputs if value is not None]


def shape_for_one(value: ir.Value) -> tuple[int, ...] | None:
    """Its shape for a batch of one image, or None if that is not known."""
    if not value.shape or not ir.Shape(value.shape[1:]).is_static():
        return None
    return 1, *ir.Shape(value.shape[1:]).numpy()


def tidy(model: ir.Model) -> None:
    """Drop what no output needs, and make every name unique."""
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    common.NameFixPass()(model)


def forget_shapes(graph: ir.Graph) -> None:
    """Clear the shapes of inner values, which every consumer of the graph infers again."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def signature(values: Iterable[ir.Value]) -> str:
    return ", ".join(f"{value.name}{value.shape}" for value in values)
