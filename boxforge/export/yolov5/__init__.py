"""YOLOv5 and YOLOv3 from the classic PyTorch repositories: a pickled `models.yolo.Model`."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from boxforge.errors import ModelError
from boxforge.export.anchors import AnchorHead, doubled_and_squared
from boxforge.export.checkpoint import named_classes, pickled_model
from boxforge.export.family import Imported, Request
from boxforge.export.names import names_of
from boxforge.export.yolov5.layers import find_layer
from boxforge.recipe import Recipe, Size
from boxforge.spec import Spec, Thresholds

SOURCES = "a YOLOv5 or YOLOv3 checkpoint (.pt)"


def accepts(request: Request) -> bool:
    if isinstance(request.source, nn.Module):
        return _live_model(request.source) is not None
    return request.has_suffix(".pt", ".pth") and any(
        name.startswith("models.yolo.") for name in named_classes(request.source)
    )


def load(request: Request) -> Imported:
    model: Any
    if isinstance(request.source, Path):
        model = pickled_model(request.source, find_layer)
    else:
        model = copy.deepcopy(_live_model(request.source))
    *layers, detect = model.cpu().float().model
    if type(detect).__name__ != "Detect":
        raise ModelError(f"The model ends in {type(detect).__name__}, not in a Detect layer.")

    strides = detect.stride.tolist()
    heads = [
        AnchorHead(
            anchors * stride,
            (stride, stride),
            reach=2.0,
            size=lambda raw: doubled_and_squared(raw.sigmoid()),
        )
        for anchors, stride in zip(detect.anchors, strides, strict=True)
    ]
    multiple = int(max(strides))
    side = 1280 if multiple == 64 else 640  # the models with a fourth level were trained at 1280
    recipe = Recipe(Size(side, side), "letterbox", multiple=multiple)
    names = names_of(getattr(model, "names", None), detect.nc)
    spec = Spec("yolov5", names, recipe, Thresholds(0.25, 0.45, best_class_only=True))
    return Imported(Network(layers, detect.f, detect.m), heads, spec)


class Network(nn.Module):
    """Runs a YOLO layer list, in which each layer's `f` says whose outputs it reads."""

    def __init__(self, layers: list[nn.Module], taps: list[int], ends: nn.ModuleList) -> None:
        super().__init__()
        self.layers, self.taps, self.ends = nn.ModuleList(layers), taps, ends

    def forward(self, images: Tensor, valid_size: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        layer: Any
        for layer in self.layers:
            earlier = outputs or [images]
            reads = earlier[layer.f] if isinstance(layer.f, int) else [earlier[i] for i in layer.f]
            outputs.append(layer(reads))
        return [end(outputs[tap]) for tap, end in zip(self.taps, self.ends, strict=True)]


def _live_model(module: nn.Module) -> nn.Module | None:
    """The model itself, inside whatever wrappers torch.hub put around it."""
    return next((m for m in module.modules() if type(m).__module__ == "models.yolo"), None)
