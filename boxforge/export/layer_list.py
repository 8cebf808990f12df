"""What the classic YOLO repositories and Ultralytics share: a model that is a list of layers."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from boxforge.errors import ModelError
from boxforge.export.checkpoint import named_classes
from boxforge.export.family import Request


class Model(nn.Module):
    """Unpickles in the place of theirs, to hold its layers and class names."""


class Detect(nn.Module):
    """Unpickles in the place of theirs, to hold its output branches and strides."""


class LayerList(nn.Module):
    """Each layer's `f` says whose outputs it reads. Each of `ends` reads the layer at its tap."""

    def __init__(self, layers: list[nn.Module], taps: list[int], ends: Iterable[nn.Module]) -> None:
        super().__init__()
        first = next(part for part in layers[0].modules() if isinstance(part, nn.Conv2d))
        if first.in_channels not in (3, 12):  # 12 after Focus has stacked four pixels
            raise ModelError("The model does not take three channels. Only colour is supported.")
        self.layers, self.taps, self.ends = nn.ModuleList(layers), taps, nn.ModuleList(ends)

    def forward(self, images: Tensor, valid_size: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        layer: Any
        for layer in self.layers:
            earlier = outputs or [images]
            reads = earlier[layer.f] if isinstance(layer.f, int) else [earlier[i] for i in layer.f]
            outputs.append(layer(reads))
        return [end(outputs[tap]) for tap, end in zip(self.taps, self.ends, strict=True)]


def comes_from(request: Request, module: str) -> bool:
    """Whether the source is, or pickles, a model whose class is defined in `module`."""
    if path := request.file(".pt", ".pth"):
        return any(name.rpartition(".")[0] == module for name in named_classes(path))
    return _live_model(request, module) is not None


def live_copy(request: Request, module: str) -> Any:
    return copy.deepcopy(_live_model(request, module))


def _live_model(request: Request, module: str) -> nn.Module | None:
    """The model itself, inside whatever wrappers its library put around it."""
    parts = request.source.modules() if isinstance(request.source, nn.Module) else ()
    return next((part for part in parts if type(part).__module__ == module), None)
