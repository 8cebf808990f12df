"""Our operators as ONNX local functions: the form that stock ONNX Runtime runs.

Each body is written for its node, since an ONNX function cannot take a varying number of inputs.
"""

import numpy as np
import onnx.parser
import onnx_ir as ir

from boxforge.graph.operators import nms, proposals, regions
from boxforge.kernels.nms import LogitNms, Nms
from boxforge.kernels.operator import Operator
from boxforge.kernels.proposals import Proposals
from boxforge.kernels.roi import RegionOperator
from boxforge.kernels.table import KERNELS

OPSET = 19
IR_VERSION = 9  # the first with opset 19, and so the one that most runtimes read
DOMAIN = "boxforge"
SHORTLIST = "Shortlist"


def operator_of(node: ir.Node) -> Operator:
    values = {name: np.ravel(each.value).tolist() for name, each in node.attributes.items()}
    return KERNELS[node.op_type].from_fields(values)


def attach_functions(model: ir.Model, *, dense: bool = False) -> None:
    """Give `model` the body of each of our operators that it uses.

    With `dense`, proposals fill all their slots, as their kernel's do.
    """
    model.opset_imports[DOMAIN] = 1
    for node in model.graph:
        if node.domain == DOMAIN:
            attributes = f"<{', '.join(node.attributes)}>" if node.attributes else ""
            header = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>'
            text = f"{header} {node.op_type} {attributes} {_body(node, dense)}"
            function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
            model.functions[function.identifier()] = function


def _body(node: ir.Node, dense: bool) -> str:
    if node.op_type == SHORTLIST:
        return nms.SHORTLIST
    if node.op_type == Nms.name:
        return nms.body(bool(node.attributes.get_int("own_boxes")))
    operator = operator_of(node)
    if isinstance(operator, LogitNms):
        return nms.logit_body(operator)
    if isinstance(operator, Proposals):
        return proposals.body(operator, len(node.inputs) - 2, dense)
    assert isinstance(operator, RegionOperator)
    return regions.body(operator, half=node.outputs[0].dtype == ir.DataType.FLOAT16)
