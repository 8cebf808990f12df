"""Join a family's network, its heads and the shared tail into one ONNX model."""

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from boxforge import __version__
from boxforge.export.decode import Decode
from boxforge.export.family import Imported
from boxforge.export.own.onnx_file import OnnxNetwork
from boxforge.export.trace import Tracer
from boxforge.graph.edit import forget_shapes, tidy
from boxforge.graph.fold import fold_constants
from boxforge.graph.fuse import fuse_into_convolutions
from boxforge.graph.operators import DOMAIN, IR_VERSION, SHORTLIST, attach_functions
from boxforge.graph.tail import end_with_nms
from boxforge.kernels.proposals import Proposals
from boxforge.recipe import Recipe
from boxforge.spec import IMAGES, PROPOSAL_SCORE, PROPOSALS, VALID_SIZE


def assemble(imported: Imported, trace: Tracer) -> ir.Model:
    recipe, network = imported.spec.recipe, imported.network.eval()
    batch: int | str = "batch" if imported.spec.batches else 1
    images, valid_size = _examples(
        recipe, 2 if imported.spec.batches else 1, large=bool(imported.spec.regions)
    )
    inputs: tuple[Tensor, ...] = (images, valid_size)
    if regions := imported.spec.regions:
        proposals = torch.tensor([0.0, 0.0, 8.0, 8.0]).repeat(len(images), 11, 1)
        inputs += (proposals,) if regions.given else (torch.zeros(1), proposals)
    with torch.no_grad():
        raws = list(network(*inputs))
    by_image = [0] if imported.spec.batches else []
    by_size = [2, 3] if recipe.multiple else []
    if isinstance(network, OnnxNetwork):
        model = network.model
    else:
        by_rank = {1: [], 2: by_image, 3: [*by_image, 1], 4: by_image + by_size}
        model = trace(network, inputs, [by_rank[each.ndim] for each in inputs])
    graph = model.graph
    sides = ("height", "width") if recipe.multiple else recipe.size
    graph.inputs[0].name, graph.inputs[0].shape = IMAGES, ir.Shape([batch, 3, *sides])
    graph.inputs[1].name, graph.inputs[1].shape = VALID_SIZE, ir.Shape([batch, 2])
    if regions and regions.given:
        graph.inputs[2].name, graph.inputs[2].shape = PROPOSALS, ir.Shape([batch, "regions", 4])
    elif regions:  # the last input stood in for the shape of the network's own proposals
        graph.inputs[2].name = PROPOSAL_SCORE
        own = next(node for node in graph if node.op_type == Proposals.name)
        graph.inputs.pop().replace_all_uses_with(own.outputs[0])
    _append_decode(graph, imported, raws, valid_size, trace)

    # The two traces named their free sides independently, so equal names would mean nothing.
    forget_shapes(graph)
    common.ClearMetadataAndDocStringPass()(model)  # torch notes source paths on every node
    common.InlinePass()(model)
    attach_functions(model)
    tidy(model)
    fold_constants(model)
    fuse_into_convolutions(model)
    common.DeduplicateInitializersPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    tidy(model)
    forget_shapes(graph)

    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    common.RemoveUnusedOpsetsPass()(model)
    model.ir_version = IR_VERSION
    model.producer_name, model.producer_version = "boxforge", __version__
    model.metadata_props.clear()
    model.metadata_props.update(imported.spec.to_metadata())
    return model


def _examples(recipe: Recipe, batch: int, large: bool) -> tuple[Tensor, Tensor]:
    """Small, with no side equal to 1 or to another: tracing would take that for a rule.

    A user's own backbone may not pad, and then needs a `large` one.
    """
    size = recipe.size
    if recipe.multiple:
        step = recipe.multiple * -(-(96 if large else 32) // recipe.multiple)
        size = recipe.canvas((3 * step, 5 * step))
    return torch.zeros(batch, 3, *size), torch.tensor([size] * batch, dtype=torch.int32)


def _append_decode(
    graph: ir.Graph, imported: Imported, raws: list[Tensor], valid_size: Tensor, trace: Tracer
) -> None:
    """Continue from the network's raw outputs to the end of the model."""
    by_image = [0] if len(valid_size) > 1 else []
    raw_axes = [
        [axis for axis in range(raw.ndim) if value.shape is None or value.shape.is_dynamic(axis)]
        for raw, value in zip(raws, graph.outputs, strict=True)
    ]
    module = Decode(imported)
    chosen = [torch.cat([cells, cells]) for cells in module.every_cell(raws)]  # never a single one
    free_axes = [*raw_axes, *[[0]] * len(chosen), by_image]
    decode = trace(module, [*raws, *chosen, valid_size], free_axes).graph

    raw_inputs, chosen_inputs = decode.inputs[: len(raws)], decode.inputs[len(raws) : -1]
    ir.convenience.replace_all_uses_with(
        [*raw_inputs, decode.inputs[-1]], [*graph.outputs, graph.inputs[1]]
    )
    boxes, scores, *bounds = decode.outputs
    _move_into(graph, decode)
    graph.outputs[:] = [boxes, scores]
    score = end_with_nms(graph, own_boxes=len(boxes.shape or ()) == 4)["score"]
    for cells, bound in zip(filter(ir.Value.uses, chosen_inputs), bounds, strict=True):
        shortlist = ir.node(SHORTLIST, [bound, score], domain=DOMAIN)
        graph.append(shortlist)
        cells.replace_all_uses_with(shortlist.outputs[0])
    graph.sort()


def _move_into(graph: ir.Graph, part: ir.Graph) -> None:
    nodes, initializers = list(part), list(part.initializers.values())
    part.outputs.clear()
    part.initializers.clear()
    part.remove(nodes)
    for value in (*initializers, *(value for node in nodes for value in node.outputs)):
        value.name = f"decode/{value.name}"
    for node in nodes:
        node.name = f"decode/{node.name}"
    for value in initializers:
        graph.register_initializer(value)
    graph.extend(nodes)
