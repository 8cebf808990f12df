"""Detection checkpoints of the Ultralytics package: YOLOv8, 11, 26 and their kin.

Its layer classes come from the user's own installation; its model and head classes never run.
"""

import functools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from boxforge.errors import ModelError, OptionError, UnavailableError
from boxforge.export.checkpoint import load_checkpoint, named_classes, pickled_model
from boxforge.export.family import Cells, Head, Imported, Request
from boxforge.export.layer_list import Detect, LayerList, Model, comes_from, live_copy
from boxforge.export.names import names_of
from boxforge.recipe import Recipe, Size
from boxforge.spec import Spec, Thresholds

log = logging.getLogger(__name__)

SOURCES = "an Ultralytics YOLOv8, 11 or 26 detection checkpoint (.pt)"
OPTIONS = ("nms_free", "entry")

_MODULE = "ultralytics.nn.tasks"
# A pickle can call the constructor of any class that is allowed. These only make layers, whereas
# others download weights or evaluate text.
_LAYERS = """
    A2C2f AAttn ABlock Attention Bottleneck BottleneckCSP C1 C2 C2PSA C2f C2fCIB C2fPSA C3 C3Ghost
    C3f C3k C3k2 C3x CBAM CIB ChannelAttention Concat Conv Conv2 DFL DWConv Focus GhostBottleneck
    GhostConv LightConv PSA PSABlock RepConv RepVGGDW SCDown SPP SPPF SpatialAttention
""".split()
_HOLDERS = {"DetectionModel": Model, "Detect": Detect, "v10Detect": Detect}
_OTHER_TASKS = {
    "Segment": "a segmentation",
    "Pose": "a pose",
    "OBB": "a rotated-box (OBB)",
    "Classif": "a classification",
    "Depth": "a depth",
    "RTDETR": "an RT-DETR",
    "World": "a YOLO-World",
    "YOLOE": "a YOLOE",
}


def accepts(request: Request) -> bool:
    return comes_from(request, _MODULE)


def load(request: Request) -> Imported:
    model: Any
    if isinstance(path := request.source, Path):
        _refuse_other_tasks(named_classes(path), path)
        checkpoint = load_checkpoint(path, _find_layer)
        model, entry = pickled_model(checkpoint, path, request.entry)
        arguments = checkpoint.get("train_args") if isinstance(checkpoint, dict) else None
    else:
        model, entry = live_copy(request, _MODULE), None
        _refuse_other_tasks([type(model.model[-1]).__name__], "The module")
        arguments = getattr(model, "args", None)
    *layers, detect = model.cpu().float().model

    has_own = getattr(detect, "one2one_cv2", None) is not None
    if request.nms_free and not has_own:
        raise OptionError("This model has no NMS-free head. Drop --nms-free.")
    if request.nms_free or detect.cv2 is None:  # fusing keeps only the head that was in use
        branches, thresholds = (detect.one2one_cv2, detect.one2one_cv3), Thresholds(0.25, iou=1.0)
    else:
        branches, thresholds = (detect.cv2, detect.cv3), Thresholds(0.25, 0.7, best_class_only=True)
        if has_own:
            log.info(
                "Taking the head that uses NMS, as Ultralytics does. --nms-free takes the other."
            )

    strides = detect.stride.tolist()
    multiple = max(int(max(strides)), 32)
    trained_at = arguments.get("imgsz") if isinstance(arguments, dict) else None
    size = Size(*(side + -side % multiple for side in Size.parse(trained_at or 640)))
    names = names_of(getattr(model, "names", None), detect.nc)
    recipe = Recipe(size, "letterbox", multiple=multiple)
    spec = Spec(
        "ultralytics", names, recipe, thresholds, Thresholds(0.001, thresholds.iou), entry=entry
    )
    network = LayerList(layers, detect.f, map(Branches, *branches))
    return Imported(network, [DistanceHead(stride, detect.reg_max) for stride in strides], spec)


class Branches(nn.Module):
    def __init__(self, boxes: nn.Module, classes: nn.Module) -> None:
        super().__init__()
        self.boxes, self.classes = boxes, classes

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.boxes(x), self.classes(x)], dim=1)


@dataclass(frozen=True)
class DistanceHead(Head):
    """Each cell holds how far its centre is from the four edges, in cells; then the classes."""

    stride: float
    bins: int
    """Above 1, each distance is a distribution over this many."""

    def telling(self, channels: int) -> range:
        return range(4 * self.bins, channels)

    def bound(self, values: Tensor) -> Tensor:
        return values.amax(dim=1, keepdim=True).sigmoid()

    def scores(self, cells: Cells) -> Tensor:
        return cells.values[:, 4 * self.bins :].sigmoid()

    def boxes(self, cells: Cells) -> Tensor:
        distances = cells.values[:, : 4 * self.bins]
        if self.bins > 1:
            shares = torch.unflatten(distances, 1, (4, self.bins)).softmax(dim=2)
            distances = (shares * torch.arange(float(self.bins))[:, None]).sum(dim=2)
        centre = torch.stack([cells.column, cells.row] * 2) + 0.5
        outwards = torch.tensor([-1.0, -1.0, 1.0, 1.0])[:, None]  # left, top, right, bottom
        return (centre + distances * outwards).transpose(1, 2) * self.stride


def _refuse_other_tasks(class_names: list[str], origin: object) -> None:
    for word, kind in _OTHER_TASKS.items():
        if any(word in name.rpartition(".")[2] for name in class_names):
            raise ModelError(f"{origin} is {kind} model. boxforge takes plain detection models.")


def _find_layer(pickled_name: str) -> type | None:
    module, _, name = pickled_name.rpartition(".")
    if not module.startswith("ultralytics.nn."):
        return None
    if name in _LAYERS:
        return next((vars(home)[name] for home in _layer_modules() if name in vars(home)), None)
    return _HOLDERS.get(name)


@contextmanager
def contained() -> Iterator[None]:
    """Import Ultralytics in here, and the process stays as it was.

    It would probe the network, print a greeting, turn off OpenCV's threads, and replace
    `Image.open` with a function that runs pip when a picture cannot be read.
    """
    threads = cv2.getNumThreads()
    try:
        with (
            mock.patch.dict(os.environ, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false"),
            mock.patch.object(Image, "open", Image.open),
            mock.patch.object(torch, "save", torch.save),
            np.printoptions(),
            warnings.catch_warnings(),
            redirect_stdout(sys.stderr),
        ):
            yield
    finally:
        cv2.setNumThreads(threads)


@functools.cache
def _layer_modules() -> list[Any]:
    try:
        with contained():
            return [import_module(f"ultralytics.nn.modules.{name}") for name in ("conv", "block")]
    except ImportError as error:
        raise UnavailableError(
            "This checkpoint is made of the ultralytics package's layers, and that package cannot "
            f"be imported ({error}). Its licence is AGPL-3.0, so boxforge does not install it. "
            "Run: pip install ultralytics-opencv-headless"
        ) from error
