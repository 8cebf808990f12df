"""The part shared by backends whose input is prepared on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxforge.recipe import Size
from boxforge.runtime.backends.base import Backend, Placed, write_proposals
from boxforge.runtime.preprocess import preprocess
from boxforge.spec import (
    ALL_THRESHOLDS,
    IMAGES,
    PIXELS,
    PROPOSALS,
    VALID_SIZE,
    Precision,
    Spec,
    Thresholds,
)


class HostBackend(Backend):
    device = "CPU"
    precision: Precision = "fp32"
    dense = False
    """Whether its graph has a fixed number of proposals. Otherwise it has as many as are given."""
    takes_bytes = False
    """Whether its graph normalises the pixels itself."""

    def __init__(self, spec: Spec, canvas: Size | None, batch: int) -> None:
        self.spec, self.canvas, self.batch = spec, canvas, batch
        self.thresholds = spec.thresholds
        self.feeds = threshold_feeds(spec.thresholds)
        self._memory: NDArray[Any] = np.empty(0)  # reused: new pages cost more than filling them

    def stage(self, pictures: Sequence[Placed], thresholds: Thresholds) -> None:
        height, width = pictures[0].placement.canvas
        needed = len(pictures) * 3 * height * width
        if needed > self._memory.size:
            self._memory = np.empty(needed, np.uint8 if self.takes_bytes else np.float32)
        images = self._memory[:needed].reshape(-1, 3, height, width)
        for (frame, placement, _), image in zip(pictures, images, strict=True):
            assert isinstance(frame, np.ndarray)
            preprocess(frame, self.spec.recipe, placement, image)
        if thresholds != self.thresholds:
            self.thresholds, self.feeds = thresholds, threshold_feeds(thresholds)
        self.feeds[PIXELS if self.takes_bytes else IMAGES] = images
        self.feeds[VALID_SIZE] = np.array([each.placement.resized for each in pictures], np.int32)
        if self.spec.proposals_per_run:
            self.feeds[PROPOSALS] = np.empty((len(pictures), self._slots(pictures), 4), np.float32)
            write_proposals(pictures, self.feeds[PROPOSALS])

    def _slots(self, pictures: Sequence[Placed]) -> int:
        if self.dense:
            return self.spec.proposals_per_run or 0
        return max(1, *(len(each.proposals) for each in pictures if each.proposals is not None))

    def close(self) -> None:
        self.feeds, self._memory = {}, np.empty(0, np.float32)


def threshold_feeds(thresholds: Thresholds) -> dict[str, NDArray[Any]]:
    return {
        name: np.array([getattr(thresholds, name)], dtype) for name, dtype in ALL_THRESHOLDS.items()
    }
