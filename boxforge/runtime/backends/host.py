"""The part shared by backends whose input is prepared on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxforge.recipe import Placement, Size
from boxforge.runtime.backends.base import Backend
from boxforge.runtime.pictures import Frame
from boxforge.runtime.preprocess import preprocess
from boxforge.spec import IMAGES, THRESHOLD_INPUTS, VALID_SIZE, Precision, Spec, Thresholds


class HostBackend(Backend):
    device = "CPU"
    precision: Precision = "fp32"

    def __init__(self, spec: Spec, canvas: Size | None, batch: int) -> None:
        self.spec, self.canvas, self.batch = spec, canvas, batch
        self.thresholds = spec.thresholds
        self.feeds = _threshold_feeds(spec.thresholds)
        self._memory = np.empty(0, np.float32)  # reused: fresh pages cost more than filling them

    def stage(
        self, frames: Sequence[Frame], placements: Sequence[Placement], thresholds: Thresholds
    ) -> None:
        height, width = placements[0].canvas
        needed = len(frames) * 3 * height * width
        if needed > self._memory.size:
            self._memory = np.empty(needed, np.float32)
        images = self._memory[:needed].reshape(-1, 3, height, width)
        for frame, placement, image in zip(frames, placements, images, strict=True):
            preprocess(frame, self.spec.recipe, placement, image)
        if thresholds != self.thresholds:
            self.thresholds, self.feeds = thresholds, _threshold_feeds(thresholds)
        self.feeds[IMAGES] = images
        self.feeds[VALID_SIZE] = np.array([place.resized for place in placements], np.int32)

    def close(self) -> None:
        self.feeds, self._memory = {}, np.empty(0, np.float32)


def _threshold_feeds(thresholds: Thresholds) -> dict[str, NDArray[Any]]:
    return {
        name: np.array([getattr(thresholds, name)], dtype)
        for name, dtype in THRESHOLD_INPUTS.items()
    }
