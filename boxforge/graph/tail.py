"""The ending that every model shares: its thresholds as inputs, NMS, and the fixed outputs."""

import numpy as np
import onnx_ir as ir

from boxforge.graph.operators import DOMAIN
from boxforge.kernels import NMS
from boxforge.spec import THRESHOLD_INPUTS, output_layout


def end_with_nms(graph: ir.Graph) -> dict[str, ir.Value]:
    """Pass the graph's two outputs, boxes and scores, through NMS. Returns the new inputs."""
    thresholds = {
        name: ir.val(name, _dtype(dtype), [1]) for name, dtype in THRESHOLD_INPUTS.items()
    }
    outputs = [ir.val(name) for name in output_layout(0)]
    inputs = [*graph.outputs, *thresholds.values()]
    graph.inputs.extend(thresholds.values())
    graph.append(ir.node(NMS, inputs, domain=DOMAIN, outputs=outputs, name="nms"))
    graph.outputs[:] = outputs
    declare_outputs(graph, "batch", None)
    return thresholds


def declare_outputs(graph: ir.Graph, batch: int | str, slots: int | None) -> None:
    """State the types and shapes of what NMS gives. Without `slots`, the input sets the size."""
    for output, (dtype, shape) in zip(graph.outputs, output_layout(0).values(), strict=True):
        output.dtype = _dtype(dtype)
        output.shape = ir.Shape([batch, *(side or slots or "slots" for side in shape)])


def nms_node(graph: ir.Graph) -> ir.Node:
    return next(node for node in reversed(graph) if node.op_type == NMS)


def _dtype(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(name))
