"""Take parts of a model out as models of their own, which meet at tensors of the same name."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from boxforge.graph.edit import operands


def cut_before(model: ir.Model, names: Collection[str]) -> tuple[ir.Model, ir.Model]:
    """What the named nodes cannot affect; and those nodes with all that follows from them."""
    graph, after = model.graph, set[ir.Node]()
    for node in graph:
        last = any(value.is_graph_output() for value in node.outputs)
        if last or node.name in names or not after.isdisjoint(producers(node)):
            after.add(node)
    second = extract(model, [node for node in graph if node in after])
    by_name = {value.name: value for value in second.graph.outputs}
    second.graph.outputs[:] = [by_name[value.name] for value in graph.outputs]
    first = extract(model, [node for node in graph if node not in after], inputs=graph.inputs)
    return first, second


def extract(model: ir.Model, nodes: list[ir.Node], inputs: Collection[ir.Value] = ()) -> ir.Model:
    """A model of `nodes`. It takes `inputs` and what they read, and gives what others read."""
    inside = set(nodes)
    read = dict.fromkeys([*inputs, *(value for node in nodes for value in _reads(node))])
    read_outside = {value for node in model.graph if node not in inside for value in _reads(node)}
    made = (value for node in nodes for value in node.outputs)
    view = ir.GraphView(
        [value for value in read if value.producer() not in inside and not value.is_initializer()],
        [value for value in made if value in read_outside or value.is_graph_output()],
        nodes=nodes,
        initializers=[value for value in read if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name="part",
    )
    functions = list(model.functions.values())
    part = ir.Model(view.clone(), ir_version=model.ir_version, functions=functions)
    common.RemoveUnusedFunctionsPass()(part)
    return part


def producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in _reads(node) if (producer := value.producer())]


def _reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its branches use."""
    branches = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    inner = (value for branch in branches for each in branch for value in _reads(each))
    return [*operands(node), *(value for value in inner if not _is_inside(value, node))]


def _is_inside(value: ir.Value, node: ir.Node) -> bool:
    return any(value.graph is attribute.value for attribute in node.attributes.values())
