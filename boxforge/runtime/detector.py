"""`Detector`: pictures in, boxes out, on whichever backend is best."""

import logging
import threading
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from typing_extensions import Unpack

from boxforge.detections import Detections
from boxforge.errors import BoxforgeError, OptionError
from boxforge.files import StrPath
from boxforge.recipe import Channels, Placement, Size, SizeLike
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.choice import open_backend
from boxforge.runtime.options import BackendName, Options
from boxforge.runtime.pictures import Frame, Picture, as_frame, as_frames
from boxforge.runtime.preprocess import to_picture
from boxforge.spec import THRESHOLD_INPUTS, Precision, Thresholds

log = logging.getLogger(__name__)


class Overrides(TypedDict, total=False):
    """The fields of `Thresholds`, for one call. None keeps the model's default."""

    score: float | None
    iou: float | None
    max_detections: int | None
    agnostic: bool | None
    best_class_only: bool | None


class Stages(NamedTuple):
    """Seconds. On a GPU, `prepare` only copies the frame: resizing is part of `infer`."""

    prepare: float
    infer: float
    finish: float


class Detector:
    """Runs an exported `.onnx` or a built `.engine`.

    `backend="auto"` takes TensorRT, else torch on a GPU, else ONNX Runtime, and `precision="auto"`
    takes FP16 on a GPU. `size` fixes the canvas. `batch` is the most pictures in one run, and
    `max_detections` the most boxes that any call may ask for.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        backend: BackendName = "auto",
        precision: Precision | Literal["auto"] = "auto",
        size: SizeLike | None = None,
        batch: int | None = None,
        max_detections: int | None = None,
        device: int = 0,
    ) -> None:
        wanted = None if precision == "auto" else precision
        options = Options.parse(wanted, size, batch, max_detections)
        self._backend = open_backend(Path(model), backend, options, device)
        self._lock = threading.Lock()
        self._closed = False
        self.spec = self._backend.spec
        self.backend, self.precision = self._backend.name, self._backend.precision
        self.device, self.canvas = self._backend.device, self._backend.canvas
        self.batch_size = self._backend.batch
        slots = max_detections or self.spec.thresholds.max_detections
        self.thresholds = replace(self.spec.thresholds, max_detections=slots)
        """The defaults for every call."""
        self.last_stages = Stages(0.0, 0.0, 0.0)
        """Where the time of the latest picture or batch went."""
        if not self.spec.trained:
            log.warning("The weights are untrained: its speed is real, but its boxes mean nothing.")
        log.info("Running on %s", str(self))  # a kept log record must not keep the GPU's memory

    def __call__(
        self, picture: Picture, *, channels: Channels = "bgr", **overrides: Unpack[Overrides]
    ) -> Detections:
        """Detect in a path, encoded bytes, a PIL image, or an array in the order `channels`."""
        return self._detect([as_frame(picture, channels)], self.thresholds_for(**overrides))[0]

    def batch(
        self,
        pictures: Iterable[Picture],
        *,
        channels: Channels = "bgr",
        **overrides: Unpack[Overrides],
    ) -> list[Detections]:
        """Detect in any number of pictures. Each result equals that picture run alone."""
        frames, thresholds = as_frames(pictures, channels), self.thresholds_for(**overrides)
        results: list[Detections] = []
        while chunk := list(islice(frames, self.batch_size)):
            results += self._detect(chunk, thresholds)
        return results

    def thresholds_for(self, **overrides: Unpack[Overrides]) -> Thresholds:
        """The thresholds that a call with these overrides would use."""
        given: dict[str, Any] = {k: value for k, value in overrides.items() if value is not None}
        if not given:
            return self.thresholds
        if unknown := given.keys() - THRESHOLD_INPUTS.keys():
            raise OptionError(f"{min(unknown)} is not one of {', '.join(THRESHOLD_INPUTS)}.")
        thresholds = replace(self.thresholds, **given)
        if thresholds.max_detections > self.thresholds.max_detections:
            raise OptionError(
                f"This detector has room for {self.thresholds.max_detections} detections. "
                f"Open it, or build its engine, with max_detections={thresholds.max_detections}."
            )
        return thresholds

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        return f"{self.backend} ({self.precision}, {self.device})"

    def __repr__(self) -> str:
        return f"<Detector {self.spec.family}: {self}>"

    def _detect(self, frames: list[Frame], thresholds: Thresholds) -> list[Detections]:
        placements = [self.spec.recipe.place(Size(*f.shape[:2]), self.canvas) for f in frames]
        by_canvas: dict[Size, list[int]] = {}
        for index, placement in enumerate(placements):
            by_canvas.setdefault(placement.canvas, []).append(index)
        results: dict[int, Detections] = {}
        with self._lock:
            if self._closed:
                raise BoxforgeError("This detector has been closed. Open a new one.")
            prepare = infer = finish = 0.0
            for group in by_canvas.values():
                started = perf_counter()
                placed = [placements[index] for index in group]
                self._backend.stage([frames[index] for index in group], placed, thresholds)
                staged = perf_counter()
                outputs = self._backend.infer()
                inferred = perf_counter()
                self._backend.require_finite(outputs)
                for row, index in enumerate(group):
                    results[index] = self._read(outputs, row, placed[row], thresholds)
                prepare, infer = prepare + staged - started, infer + inferred - staged
                finish += perf_counter() - inferred
            self.last_stages = Stages(prepare, infer, finish)
        return [results[index] for index in range(len(frames))]

    def _read(
        self, outputs: Outputs, row: int, placement: Placement, thresholds: Thresholds
    ) -> Detections:
        count = int(outputs.counts[row])
        boxes = to_picture(outputs.boxes[row, :count], placement)
        # Clipping flattens a box that lies wholly in the padding.
        inside = np.flatnonzero((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))
        return Detections(
            boxes[inside],
            outputs.scores[row, inside],
            outputs.class_ids[row, inside],
            self.spec.names,
            width=placement.picture.width,
            height=placement.picture.height,
            limit_reached=thresholds.max_detections == count < int(outputs.status[row, 1]),
        )
