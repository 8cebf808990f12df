"""One torch module to one ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import nn

from boxforge.errors import ModelError
from boxforge.graph.operators import OPSET

FREE = torch.export.Dim.DYNAMIC


def trace(module: nn.Module, inputs: tuple[Any, ...], free_axes: tuple[Any, ...]) -> ir.Model:
    """`free_axes` mirrors `inputs`, with `{axis: FREE}` in the place of each tensor."""
    try:
        with torch.no_grad(), _quietly():
            program = torch.export.export(module.eval(), inputs, dynamic_shapes=free_axes)
            exported = torch.onnx.export(
                program, opset_version=OPSET, optimize=False, verbose=False
            )
    except Exception as error:  # torch has no common base class for these
        raise ModelError(f"torch could not export the network to ONNX:\n{error}") from error
    assert exported is not None
    # Of its optimiser we need only this, which resolves sequences and branches on shapes.
    onnxscript.optimizer.fold_constants(exported.model)
    return exported.model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, which no user of ours can change."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
