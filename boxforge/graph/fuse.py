"""Fold batch norm, and any other per-channel scale and shift, into the convolution before it."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.graph.edit import add_constant, constant_of, operands, tidy


def fuse_into_convolutions(model: ir.Model) -> None:
    for node in model.graph:
        if node.op_type == "Conv":
            while _absorb_next(model.graph, node):
                pass
    tidy(model)


def _absorb_next(graph: ir.Graph, conv: ir.Node) -> bool:
    parameters = operands(conv)[1:]
    output = conv.outputs[0]
    weight, *biases = map(constant_of, parameters)
    if weight is None or any(bias is None for bias in biases):
        return False
    if len(output.uses()) != 1 or output.is_graph_output():
        return False
    follower = output.consumers()[0]
    if (affine := _as_affine(follower, output, weight)) is None:
        return False

    scale, shift = (np.broadcast_to(part, len(weight)) for part in affine)
    fused = (
        weight * scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1)),
        ((biases[0] if biases else 0) * scale + shift).astype(weight.dtype),
    )
    conv.resize_inputs(3)
    for index, array in enumerate(fused, start=1):
        conv.replace_input_with(index, add_constant(graph, f"{conv.name}.{index}", array))
    for parameter in parameters:  # let go of the old weights now: they may be most of the memory
        if not parameter.uses():
            del graph.initializers[str(parameter.name)]
    follower.outputs[0].replace_all_uses_with(output, replace_graph_outputs=True)
    graph.remove(follower, safe=True)
    return True


def _as_affine(
    node: ir.Node, source: ir.Value, weight: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The scale and shift for each channel, if that is all that `node` does to `source`."""
    others = [constant_of(value) for value in operands(node) if value is not source]
    arrays = [array.astype(np.float64) for array in others if array is not None]
    if not arrays or len(arrays) != len(others):
        return None
    if node.op_type == "BatchNormalization":
        gain, shift, mean, variance = arrays
        scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return scale, shift - mean * scale
    shape = (1,) * (weight.ndim - arrays[0].ndim) + arrays[0].shape
    if node.op_type not in ("Mul", "Add") or len(shape) != weight.ndim:
        return None
    if arrays[0].size != shape[1] or shape[1] not in (1, len(weight)):
        return None
    operand = arrays[0].ravel()
    return (operand, np.zeros(1)) if node.op_type == "Mul" else (np.ones(1), operand)
