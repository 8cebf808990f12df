"""Two changes to the lowered graph, for what ONNX Runtime's CUDA provider does slowly."""

import onnx_ir as ir

from boxforge.graph.edit import append, operands, tidy
from boxforge.graph.operators import DOMAIN, SHORTLIST, attach_functions
from boxforge.graph.tail import nms_alone, nms_node

_PREFERRED_OPSET = 18
_NEWER_OPERATORS = ("DeformConv", "DequantizeLinear", "QuantizeLinear")
_NEWER_MODES = ("wrap", "half_pixel_symmetric")  # of Pad and of Resize


def split_off_nms(model: ir.Model) -> ir.Model:
    """End `model` with the rows that hold a candidate, and return its NMS as a model for the CPU.

    The provider's NMS sorts every row once for each class, and waits for the GPU each time. The
    rows that pass the score threshold are few, and finding them costs one wait.
    """
    graph, node = model.graph, nms_node(model.graph)
    boxes, scores, threshold, *_ = operands(node)
    own_boxes = bool(node.attributes.get_int("own_boxes", 0))
    nms = nms_alone(own_boxes)
    rows = append(graph, SHORTLIST, scores, threshold, domain=DOMAIN)
    graph.outputs[:] = [
        append(graph, "Gather", boxes, rows, axis=2 if own_boxes else 1),
        append(graph, "Gather", scores, rows, axis=2),
    ]
    graph.remove(node, safe=True)
    for output, nms_input in zip(graph.outputs, nms.graph.inputs, strict=False):
        output.name, output.type = f"candidates/{nms_input.name}", nms_input.type
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    attach_functions(model, dense=True)
    tidy(model)
    return nms


def prefer_older_opset(model: ir.Model) -> None:
    """Declare opset 18, unless the model uses something that 19 added.

    Before version 1.25 the provider has no Resize or Pad for opset 19. Each would run on the CPU,
    with a feature map copied down and up again.
    """
    parts: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = [node for part in parts for node in part.all_nodes()]
    if any(map(_needs_newer_opset, nodes)):
        return
    for node in nodes:
        node.attributes.pop("saturate", None)  # it matters only for FP8
        if node.op_type == "AveragePool":
            node.attributes.pop("dilations", None)
    for part in parts:
        part.opset_imports[""] = _PREFERRED_OPSET


def _needs_newer_opset(node: ir.Node) -> bool:
    if node.op_type == "AveragePool":
        return any(step != 1 for step in node.attributes.get_ints("dilations", ()))
    modes = (node.attributes.get_string(n) for n in ("mode", "coordinate_transformation_mode"))
    return node.op_type in _NEWER_OPERATORS or any(mode in _NEWER_MODES for mode in modes)
