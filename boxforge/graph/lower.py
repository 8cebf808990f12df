"""From the portable model to the graph that a GPU runs: one canvas, dense, with plugin nodes."""

from dataclasses import dataclass

import onnx_ir as ir

from boxforge.errors import ModelError, OptionError
from boxforge.graph.edit import forget_shapes, tidy
from boxforge.graph.fold import fold_constants
from boxforge.graph.half import convert_to_half
from boxforge.graph.int8.plan import stored_plan
from boxforge.graph.int8.tensorrt import check_rules, quantize_for_tensorrt
from boxforge.graph.logits import give_logits_to_nms
from boxforge.graph.oldest_parser import suit_oldest_parser
from boxforge.graph.operators import DOMAIN, SHORTLIST
from boxforge.graph.packed_input import pack_input
from boxforge.graph.plugins import mark_plugins
from boxforge.graph.shapes import fix_inputs, settle_shapes
from boxforge.graph.split import split_convolutions
from boxforge.graph.tail import declare_outputs, nms_node
from boxforge.graph.upsample import convolve_before_upsampling
from boxforge.kernels.table import KERNELS
from boxforge.recipe import Size
from boxforge.spec import Precision

# Their output's shape, or the work that they do, depends on data; a CUDA graph cannot hold that.
_UNCAPTURABLE = frozenset(["If", "Loop", "Scan", "NonZero", "NonMaxSuppression", SHORTLIST])
# These rewrites add kernels, so they leave small maps alone. A convolution of fewer pixels hardly
# fills a GPU even when whole, and a joined map of fewer values is under a megabyte in FP16.
_LEAST_SPLIT_PIXELS, _LEAST_JOINED_VALUES = 1024, 500_000


@dataclass(frozen=True)
class Target:
    canvas: Size
    precision: Precision
    batch: int | None
    """None leaves the batch size free."""
    slots: int
    raw: bool = False
    """End before NMS, with every box and score, so that no plugin is needed."""
    half_input: bool = False
    proposals: int | None = None
    """How many each picture has in a run, if the model takes them."""
    fused_norms: bool = True
    """Whether LayerNormalization may stay one node."""
    packed_input: bool = False
    """Take the images as [batch, height, width, 4], as the preprocessing kernel can write them."""
    logit_nms: bool = False
    """Give NMS the head's FP16 logits in the place of scores, if the head allows it."""


def lower(source: ir.Model, target: Target) -> ir.Model:
    """A new model that shares its weights with `source`."""
    model = source.clone()
    graph = model.graph
    batch = target.batch or "batch"
    fix_inputs(graph, batch, target.canvas, target.proposals)

    nms = nms_node(graph)
    if target.raw:
        for result, name in zip(nms.inputs, ("boxes", "scores"), strict=False):
            graph.append(ir.node("Identity", [result], outputs=[ir.val(name)]))
        graph.outputs[:] = [node.outputs[0] for node in list(graph)[-2:]]
        graph.remove(nms, safe=True)
        if any(node.op_type in KERNELS for node in graph):
            raise OptionError(
                "The R-CNN family has no raw form, since it needs our plugins before NMS as well. "
                "Drop --raw."
            )
    else:
        declare_outputs(graph, batch, target.slots)
        nms.attributes.add(ir.AttrInt64("slots", target.slots))
        nms.attributes.add(ir.AttrInt64("own_boxes", nms.attributes.get_int("own_boxes", 0)))
    mark_plugins(model)

    fold_constants(model)
    if target.batch is None:
        settle_shapes(model)
        fold_constants(model)
    if target.precision == "fp16":
        convert_to_half(model, half_input=target.half_input)
    elif target.precision == "int8":
        quantize_for_tensorrt(
            model, stored_plan(source, "tensorrt"), half=True, half_input=target.half_input
        )
        check_rules(graph)
    # These come after the INT8 plan, which knows the layers by their names in the file.
    if target.precision != "int8":  # there each part would also add its own conversions
        split_convolutions(model, _LEAST_SPLIT_PIXELS)
    convolve_before_upsampling(model, _LEAST_JOINED_VALUES, together=True)
    if target.logit_nms and not target.raw:
        give_logits_to_nms(model)
    if target.packed_input:
        pack_input(model)
    suit_oldest_parser(graph, target.fused_norms)
    tidy(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    if target.raw:
        del model.opset_imports[DOMAIN]
    if left := _UNCAPTURABLE & {node.op_type for node in graph}:
        raise ModelError(
            f"The model holds {', '.join(sorted(left))}, whose work depends on the data and cannot "
            "be captured in a CUDA graph. It runs on the CPU, with --device cpu."
        )
    forget_shapes(graph)
    return model
