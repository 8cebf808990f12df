"""`Detector`: pictures in, boxes out, on whichever backend is best."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from boxforge.detections import Detections, Stages
from boxforge.errors import BoxforgeError, OptionError
from boxforge.files import StrPath
from boxforge.recipe import Encoding, Placement, Size, SizeLike, require_choice
from boxforge.runtime.backends.base import Outputs, Placed
from boxforge.runtime.backends.choice import open_backend
from boxforge.runtime.batches import Given, in_batches
from boxforge.runtime.forks import bind_to_process
from boxforge.runtime.options import BackendName, DeviceName, Options
from boxforge.runtime.pictures import Picture, several
from boxforge.runtime.preprocess import to_picture
from boxforge.runtime.proposals import Chunks, Proposer, checked, on_canvas
from boxforge.runtime.selective_search import selective_search
from boxforge.runtime.surface import Pixels, as_pixels, on_host, size_of
from boxforge.runtime.video.source import SourceLike, as_sources
from boxforge.runtime.video.stream import Stream, stream
from boxforge.spec import ALL_THRESHOLDS, Precision, Thresholds

log = logging.getLogger(__name__)


class Overrides(TypedDict, total=False):
    """The fields of `Thresholds`, for one call. None keeps the model's default."""

    score: float | None
    iou: float | None
    max_detections: int | None
    agnostic: bool | None
    best_class_only: bool | None
    proposal_score: float | None


class Detector:
    """Runs an exported `.onnx` or a built `.engine`.

    `backend="auto"` takes TensorRT, else torch on a GPU, else OpenVINO, else ONNX Runtime.
    `precision="auto"` takes FP16 on a GPU, and BF16 on OpenVINO if the CPU has it and the model
    passes the check in it. `device` is a GPU's number, or "cpu". `size` fixes the canvas.
    `batch` is the most pictures in one run, and `max_detections` the most boxes that any call may
    ask for. `threads` limits the CPU's. `proposer` takes the place of selective search, for a Fast
    R-CNN or an R-CNN.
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
        device: DeviceName = 0,
        threads: int | None = None,
        proposer: Proposer | None = None,
    ) -> None:
        wanted = None if precision == "auto" else precision
        options = Options.parse(wanted, size, batch, max_detections, threads)
        self._backend = open_backend(Path(model), backend, options, device)
        self._lock = threading.Lock()
        self._closed, self._process = False, bind_to_process(self)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._warm_for: set[Size] = set()
        self.spec = self._backend.spec
        self.backend, self.precision = self._backend.name, self._backend.precision
        self.device, self.canvas = self._backend.device, self._backend.canvas
        self.batch_size = self._backend.batch
        slots = max_detections or self.spec.thresholds.max_detections
        self.thresholds = replace(self.spec.thresholds, max_detections=slots)
        """The defaults for every call."""
        self._proposer, regions = proposer, self.spec.regions
        self._chunks = Chunks(self._backend, regions.chunk) if regions and regions.chunk else None
        if not self.spec.trained:
            log.warning("The weights are untrained: its speed is real, but its boxes mean nothing.")
        log.info("Running on %s", str(self))  # a kept log record must not keep the GPU's memory

    def __call__(
        self,
        picture: Picture,
        *,
        channels: Encoding = "bgr",
        proposals: ArrayLike | None = None,
        **overrides: Unpack[Overrides],
    ) -> Detections:
        """Detect in a path, encoded bytes, a PIL image, or an array that `channels` describes.

        The array may be on the GPU, and is then read where it is.
        `proposals`, for a Fast R-CNN or an R-CNN, are [n, 4]: x1, y1, x2, y2 in its pixels.
        """
        frame, thresholds = self._pixels(picture, channels), self.thresholds_for(**overrides)
        return self._detect([(frame, proposals)], thresholds)[0]

    def batch(
        self,
        pictures: Iterable[Picture],
        *,
        channels: Encoding = "bgr",
        proposals: Iterable[ArrayLike | None] | None = None,
        **overrides: Unpack[Overrides],
    ) -> list[Detections]:
        """Detect in any number of pictures. Each result equals that picture run alone."""
        thresholds = self.thresholds_for(**overrides)
        read = partial(self._pixels, channels=channels)
        runs = in_batches(several(pictures), proposals, read, self.batch_size)
        return [found for run in runs for found in self._detect(run, thresholds)]

    def stream(
        self,
        *sources: SourceLike,
        live: bool | None = None,
        channels: Encoding = "bgr",
        **overrides: Unpack[Overrides],
    ) -> Stream:
        """Each frame and its detections, from videos, cameras, URLs, pipelines or iterables.

        A file or an iterable loses no frame. A camera or a network stream gives its newest, and
        reconnects. `live` says which of the two to do, for all sources. `channels` describes the
        arrays of an iterable.
        """
        require_choice("channels", channels, Encoding)
        self._require_usable()
        if not sources:
            raise OptionError("Give a source to stream from.")
        thresholds = self.thresholds_for(**overrides)

        def detect(frames: list[Pixels]) -> list[Detections]:
            return self._detect([(frame, None) for frame in frames], thresholds)

        opened = stream(as_sources(sources, live), channels, self._backend, detect)
        self._streams.add(opened)
        self.warm_up()
        return opened

    def warm_up(self, largest: SizeLike = 64) -> None:
        """On a GPU, do now what the first call of each batch size would. `stream` calls it.

        Give the `largest` frame if it is beyond full HD, since that too needs new graphs.
        """
        if self._backend.reads_surfaces and (size := Size.parse(largest)) not in self._warm_for:
            blank: Given = (
                np.zeros((*size, 3), np.uint8),
                [] if self.spec.proposals_per_run else None,
            )
            for count in range(self.batch_size, 0, -1):
                self._detect([blank] * count, self.thresholds)
            self._warm_for.add(size)

    def thresholds_for(self, **overrides: Unpack[Overrides]) -> Thresholds:
        """The thresholds that a call with these overrides would use."""
        given: dict[str, Any] = {k: value for k, value in overrides.items() if value is not None}
        if not given:
            return self.thresholds
        if unknown := given.keys() - ALL_THRESHOLDS.keys():
            raise OptionError(f"{min(unknown)} is not one of {', '.join(ALL_THRESHOLDS)}.")
        thresholds = replace(self.thresholds, **given)
        if thresholds.max_detections > self.thresholds.max_detections:
            raise OptionError(
                f"This detector has room for {self.thresholds.max_detections} detections. "
                f"Open it, or build its engine, with max_detections={thresholds.max_detections}."
            )
        return thresholds

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        for opened in list(self._streams):
            with suppress(ValueError):  # another thread is inside it, and will be told
                opened.close()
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

    def _require_usable(self) -> None:
        if self._closed:
            raise BoxforgeError("This detector has been closed. Open a new one.")
        if os.getpid() != self._process:
            raise BoxforgeError(
                "This detector was opened before a fork, which its threads and its GPU do not "
                "survive. Open one in each worker, after the worker has started."
            )

    def _pixels(self, picture: Picture, channels: Encoding) -> Pixels:
        return as_pixels(picture, channels, self._backend.reads_surfaces)

    def _detect(self, pictures: list[Given], thresholds: Thresholds) -> list[Detections]:
        self._require_usable()  # after a fork, the lock may be held for ever
        started = perf_counter()
        placed = [self._place(*picture) for picture in pictures]
        groups: dict[object, list[int]] = {}
        for index, picture in enumerate(placed):
            groups.setdefault(index if self._chunks else picture.placement.canvas, []).append(index)
        results: dict[int, Detections] = {}
        prepare, infer, finish = perf_counter() - started, 0.0, 0.0
        with self._lock:
            self._require_usable()
            for group in groups.values():
                started = staged = perf_counter()
                if self._chunks:
                    outputs = self._chunks.run(placed[group[0]], thresholds)
                else:
                    self._backend.stage([placed[index] for index in group], thresholds)
                    staged = perf_counter()
                    outputs = self._backend.infer()
                inferred = perf_counter()
                self._backend.require_finite(outputs)
                for row, index in enumerate(group):
                    results[index] = self._read(outputs, row, placed[index].placement, thresholds)
                prepare, infer = prepare + staged - started, infer + inferred - staged
                finish += perf_counter() - inferred
        stages = Stages(prepare, infer, finish)
        return [replace(results[index], stages=stages) for index in range(len(placed))]

    def _place(self, frame: Pixels, proposals: ArrayLike | None) -> Placed:
        placement = self.spec.recipe.place(size_of(frame), self.canvas)
        regions = self.spec.regions
        if not (regions and regions.given):
            if proposals is not None or self._proposer:
                raise OptionError(
                    f"Only Fast R-CNN and R-CNN take proposals, not {self.spec.family}."
                )
            return Placed(frame, placement)
        if proposals is None:
            proposer = self._proposer or partial(selective_search, most=regions.most)
            proposals = proposer(on_host(frame))
        return Placed(frame, placement, on_canvas(checked(proposals, regions), placement))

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
