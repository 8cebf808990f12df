"""YOLOv5 and YOLOv3 from the classic PyTorch repositories: a pickled `models.yolo.Model`."""

from pathlib import Path
from typing import Any

from torch import nn

from boxforge.errors import ModelError
from boxforge.export.anchors import AnchorHead, doubled_and_squared
from boxforge.export.checkpoint import load_checkpoint, pickled_model
from boxforge.export.family import Imported, Request
from boxforge.export.layer_list import LayerList, comes_from, live_copy
from boxforge.export.names import names_of
from boxforge.export.yolov5.layers import find_layer
from boxforge.recipe import Recipe, Size
from boxforge.spec import Spec, Thresholds

SOURCES = "a classic YOLOv5 or YOLOv3 checkpoint (.pt)"
OPTIONS = ("entry",)
_MODULE = "models.yolo"


def accepts(request: Request) -> bool:
    return comes_from(request, _MODULE)


def load(request: Request) -> Imported:
    model: Any
    if isinstance(request.source, Path):
        checkpoint = load_checkpoint(request.source, find_layer)
        model, entry = pickled_model(checkpoint, request.source, request.entry)
    else:
        model, entry = live_copy(request, _MODULE), None
    *layers, detect = model.cpu().float().model
    if type(detect).__name__ != "Detect":
        raise ModelError(f"The model ends in {type(detect).__name__}, not in a Detect layer.")

    for layer in model.modules():
        if isinstance(layer, nn.Upsample) and layer.scale_factor == 2:
            layer.recompute_scale_factor = None  # the same result, without arithmetic on sizes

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
    spec = Spec("yolov5", names, recipe, Thresholds(0.25, 0.45, best_class_only=True), entry=entry)
    return Imported(LayerList(layers, detect.f, detect.m), heads, spec)
