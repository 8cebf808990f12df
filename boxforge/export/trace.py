"""One torch module to one ONNX graph, by either of torch's two exporters."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from boxforge.errors import ModelError
from boxforge.graph.edit import append, constant_of, operands
from boxforge.graph.operators import OPSET

_torch: Any = torch  # its type stubs leave out the names that only the tracer needs

Axes = Sequence[int]
Inputs = Sequence[Tensor]


def trace_by_running(
    module: nn.Module, examples: Sequence[Inputs], free_axes: Sequence[Axes]
) -> ir.Model:
    """Record a run on each example with TorchScript's tracer, which needs no symbolic shapes.

    `free_axes` has the axes of each input whose size may change, and the examples differ in all of
    them. It raises if the tracer warns or the graphs differ, since a size has then been frozen.
    """
    first, *others = (_record(module, inputs, free_axes) for inputs in examples)
    if any(other.graph.node != first.graph.node for other in others):
        raise ModelError("The traced graph depends on the size of its example.")
    model = ir.from_proto(first)
    if any(node.op_type in ("If", "Loop") or "Sequence" in node.op_type for node in model.graph):
        raise ModelError("The traced graph holds control flow.")
    _restore_inputs(model.graph, examples[0], module.state_dict())
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _read_only_needed_sides(model.graph)
    return model


def _record(module: nn.Module, inputs: Inputs, free_axes: Sequence[Axes]) -> onnx.ModelProto:
    names = _names(inputs)
    axes = {
        name: {axis: f"{name}.{axis}" for axis in free}
        for name, free in zip(names, free_axes, strict=True)
    }
    file: Any = io.BytesIO()
    # When it fails it prints its whole graph, through this function.
    with _exporting(), _chunk_as_split(), mock.patch.object(torch._C, "_jit_onnx_log"):
        warnings.filterwarnings(
            "error", "(?!torch.*results are registered)", _torch.jit.TracerWarning
        )
        torch.onnx.export(
            module.eval(),
            tuple(inputs),
            file,
            dynamo=False,
            opset_version=OPSET,
            input_names=names,
            dynamic_axes=axes,
            export_params=False,  # it would copy the weights several times
            do_constant_folding=False,
        )
    return onnx.load_model_from_string(file.getvalue())


def trace_symbolically(
    module: nn.Module, examples: Sequence[Inputs], free_axes: Sequence[Axes]
) -> ir.Model:
    """Export with `torch.export`, which is slower, and follows Python's arithmetic on sizes."""
    import onnxscript.optimizer  # slow to import

    inputs, shapes = examples[0], torch.export.ShapesCollection()
    for tensor, free in zip(inputs, free_axes, strict=True):
        shapes[tensor] = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
    with _exporting():
        program = torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=shapes)
        exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    assert exported is not None
    # Of its optimiser we need only this, which resolves sequences and branches on shapes.
    onnxscript.optimizer.fold_constants(exported.model)
    return exported.model


@contextmanager
def _exporting() -> Iterator[None]:
    """The exporters warn about their own internals, which no user of ours can change."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # torch has no common base class for these
        raise ModelError(f"torch could not export the network to ONNX:\n{error}") from error
    finally:
        logger.setLevel(level)


@contextmanager
def _chunk_as_split() -> Iterator[None]:
    """By default each chunk becomes a Slice with computed bounds, which no pass can remove."""

    def split(context: Any, source: Any, chunks: int, dim: int) -> Any:
        return context.op("Split", source, num_outputs_i=chunks, axis_i=dim, outputs=chunks)

    _torch.onnx.register_custom_op_symbolic("prim::ConstantChunk", split, OPSET)
    try:
        yield
    finally:
        _torch.onnx.unregister_custom_op_symbolic("prim::ConstantChunk", OPSET)


def _names(inputs: Inputs) -> list[str]:
    return [f"input{index}" for index in range(len(inputs))]


def _restore_inputs(graph: ir.Graph, inputs: Inputs, weights: Mapping[str, Tensor]) -> None:
    """The exporter drops the inputs that nothing reads, and has made the weights inputs."""
    found = {str(value.name): value for value in graph.inputs}
    graph.inputs[:] = [
        found.pop(name) if name in found else ir.val(name, ir.tensor(example.numpy()).dtype)
        for name, example in zip(_names(inputs), inputs, strict=True)
    ]
    for name, value in found.items():
        value.const_value = ir.tensor(weights[name].numpy(), name=name)
        graph.register_initializer(value)


def _read_only_needed_sides(graph: ir.Graph) -> None:
    """Ask a Shape for the sides that are used, so that the known ones fold into constants."""
    for shape in [node for node in graph if node.op_type == "Shape" and not node.attributes]:
        for node in shape.successors():
            bounds = [constant_of(value) for value in operands(node)[1:]]
            numbers = [each.item() for each in bounds if each is not None and each.size == 1]
            if node.op_type not in ("Gather", "Slice") or len(numbers) < len(bounds):
                continue
            if node.op_type == "Slice" and numbers[3:] not in ([], [1]):
                continue
            start, end = numbers[:2] if node.op_type == "Slice" else (numbers[0], numbers[0] + 1)
            last = {} if node.op_type == "Gather" and not end else {"end": end}
            sides = append(graph, "Shape", shape.inputs[0], start=start, **last)
            if node.op_type == "Gather" and not operands(node)[1].shape:
                sides = append(graph, "Squeeze", sides)
            node.outputs[0].replace_all_uses_with(sides, replace_graph_outputs=True)
    graph.sort()
