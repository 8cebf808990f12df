"""Turn a convolution, its activation and a Split of its channels into separate convolutions.

In a channels-last layout a Split copies the whole map, and a Concat of its parts copies it again.
Separate convolutions do the same arithmetic, and each can write straight into the Concat.
"""

import math

import numpy as np
import onnx_ir as ir

from boxforge.graph.convolutions import weights_of, with_outputs
from boxforge.graph.edit import constant_of, copy_node, operands, replace_value, shape_for_one, tidy

_ELEMENTWISE = frozenset(
    "Add Clip Div Elu Erf HardSigmoid HardSwish LeakyRelu Mish Mul Relu Sigmoid Softplus Sub "
    "Tanh".split()
)


def split_convolutions(model: ir.Model, least_pixels: int = 0) -> None:
    """Rewrite every such Split, but for those of a map known to have fewer than `least_pixels`.

    Tensors keep their names but layers do not, so apply an INT8 plan first.
    """
    graph = model.graph
    for node in list(graph):
        if node.op_type == "Split" and node.attributes.get_int("axis", 0) in (1, -3):
            shape = shape_for_one(operands(node)[0])
            if shape is None or math.prod(shape[2:]) >= least_pixels:
                _split(graph, node)
    graph.sort()
    tidy(model)


def _split(graph: ir.Graph, split: ir.Node) -> None:
    if not (chain := _chain(split)) or (weights := weights_of(chain[0])) is None:
        return
    conv, *activation = chain
    if (parts := _parts(split, len(weights))) is None:
        return
    for output, channels in zip(split.outputs, parts, strict=True):
        copies: dict[ir.Value | None, ir.Value] = {
            conv.outputs[0]: with_outputs(graph, conv, channels)
        }
        for node in activation:
            inputs = (copies.get(value, value) for value in node.inputs)
            copies[node.outputs[0]] = copy_node(graph, node, *inputs)
        replace_value(output, copies[split.inputs[0]])
    graph.remove([*chain, split], safe=True)


def _chain(split: ir.Node) -> list[ir.Node]:
    """A node and then its activation, if nothing but `split` reads what they make."""
    chain: list[ir.Node] = []

    def visit(value: ir.Value) -> bool:
        if (node := value.producer()) is None or value.is_graph_output():
            return (array := constant_of(value)) is not None and array.size == 1
        if node not in chain:
            if node.op_type in _ELEMENTWISE and not all(map(visit, operands(node))):
                return False
            chain.append(node)
        return True

    if not visit(operands(split)[0]) or any(n.op_type not in _ELEMENTWISE for n in chain[1:]):
        return []
    readers = {reader for node in chain for reader in node.successors()}
    return chain if readers <= {*chain, split} else []


def _parts(split: ir.Node, channels: int) -> list[range] | None:
    count = len(split.outputs)
    sizes = constant_of(split.inputs[1]) if operands(split)[1:] else [-(-channels // count)] * count
    if sizes is None:
        return None
    ends = np.minimum(np.cumsum(sizes), channels).tolist()
    parts = list(map(range, [0, *ends], ends))
    return parts if all(parts) else None
