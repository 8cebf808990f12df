"""Join a family's network, its heads and the shared tail into one ONNX model."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from boxforge import __version__
from boxforge.export.decode import Decode
from boxforge.export.family import Imported
from boxforge.export.own.onnx_file import OnnxNetwork
from boxforge.export.trace import trace_by_running, trace_symbolically
from boxforge.graph.edit import forget_shapes, tidy
from boxforge.graph.fold import fold_constants
from boxforge.graph.fuse import fuse_into_convolutions
from boxforge.graph.operators import DOMAIN, IR_VERSION, SHORTLIST, attach_functions
from boxforge.graph.tail import end_with_nms
from boxforge.kernels.proposals import Proposals
from boxforge.spec import IMAGES, PROPOSAL_SCORE, PROPOSALS, VALID_SIZE


class _Example(NamedTuple):
    inputs: list[Tensor]
    raws: list[Tensor]


def assemble(imported: Imported, quickly: bool) -> ir.Model:
    """`quickly` chooses the tracer that does without symbolic shapes."""
    recipe, network, regions = imported.spec.recipe, imported.network.eval(), imported.spec.regions
    batch: int | str = "batch" if imported.spec.batches else 1
    trace = trace_by_running if quickly else trace_symbolically
    examples = [_example(imported, 2 if imported.spec.batches else 1, (3, 5))]
    if quickly and (imported.spec.batches or recipe.multiple):
        examples.append(_example(imported, 1, (4, 7)))
    by_image = [0] if imported.spec.batches else []
    by_size = [2, 3] if recipe.multiple else []
    if isinstance(network, OnnxNetwork):
        model = network.model
    else:
        by_rank = {1: [], 2: by_image, 3: [*by_image, 1], 4: by_image + by_size}
        free_axes = [by_rank[each.ndim] for each in examples[0].inputs]
        model = trace(network, [each.inputs for each in examples], free_axes)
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
    _append_decode(graph, imported, examples, trace)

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


def _example(imported: Imported, batch: int, steps: tuple[int, int]) -> _Example:
    """Small, with no side equal to 1 or to another: symbolic tracing would take that for a rule."""
    recipe, regions = imported.spec.recipe, imported.spec.regions
    size = recipe.size
    if recipe.multiple:
        least = 96 if regions else 32  # a user's own backbone may not pad
        step = recipe.multiple * -(-least // recipe.multiple)
        size = recipe.canvas((steps[0] * step, steps[1] * step))
    inputs = [torch.zeros(batch, 3, *size), torch.tensor([size] * batch, dtype=torch.int32)]
    if regions:
        proposals = torch.tensor([0.0, 0.0, 8.0, 8.0]).repeat(batch, 11, 1)
        inputs += [proposals] if regions.given else [torch.zeros(1), proposals]
    with torch.no_grad():
        return _Example(inputs, list(imported.network(*inputs)))


def _append_decode(
    graph: ir.Graph, imported: Imported, examples: list[_Example], trace: Callable[..., ir.Model]
) -> None:
    """Continue from the network's raw outputs to the end of the model."""
    module, raws = Decode(imported), examples[0].raws

    def inputs_of(example: _Example, copies: int) -> list[Tensor]:
        chosen = [cells.repeat(copies) for cells in module.every_cell(example.raws)]
        return [*example.raws, *chosen, example.inputs[1]]

    raw_axes = [
        [axis for axis in range(raw.ndim) if value.shape is None or value.shape.is_dynamic(axis)]
        for raw, value in zip(raws, graph.outputs, strict=True)
    ]
    free_axes = [*raw_axes, *[[0]] * len(imported.heads), [0] if imported.spec.batches else []]
    # The number of chosen cells is never 1, and differs from one example to the next.
    inputs = [inputs_of(examples[0], 2), inputs_of(examples[-1], 3)]
    decode = trace(module, inputs, free_axes).graph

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
