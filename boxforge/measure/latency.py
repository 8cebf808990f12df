"""End-to-end latency: from a decoded frame in host memory to boxes in host memory."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import numpy as np
from typing_extensions import Unpack

from boxforge.detections import Detections, Stages
from boxforge.errors import PictureError
from boxforge.measure.power import metering, power_mode
from boxforge.recipe import Size, require_count
from boxforge.runtime.detector import Detector, Overrides
from boxforge.runtime.pictures import Frame, Picture, as_frames

PAPER_FPS = {"YOLO": 45, "Fast YOLO": 155}
"""Redmon et al. 2016, on a Titan X at batch 1."""

_SECONDS, _LEAST_RUNS = 3.0, 20
_WARM_UP_SECONDS, _LEAST_WARM_UPS = 0.3, 2


@dataclass(frozen=True)
class Percentiles:
    """Milliseconds."""

    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Percentiles":
        return cls(*(np.percentile(seconds, [50, 90, 99]) * 1000).tolist())


@dataclass(frozen=True)
class Latency:
    fps: float
    """Pictures over the time that they took, so slow calls count in full."""
    latency_ms: Percentiles
    """Of one call, which holds a whole batch."""
    stages_ms: dict[str, Percentiles]
    first_call_ms: float
    runs: int
    conditions: dict[str, Any]
    watts: float | None = None
    """The whole board's mean draw, where it has a meter."""

    @property
    def millijoules_per_frame(self) -> float | None:
        return None if self.watts is None else 1000 * self.watts / self.fps

    def to_dict(self) -> dict[str, Any]:
        verdict = {name: {"fps": fps, "met": self.fps >= fps} for name, fps in PAPER_FPS.items()}
        return {
            **asdict(self),
            "millijoules_per_frame": self.millijoules_per_frame,
            "paper": verdict,
        }


def measure_latency(
    detector: Detector,
    pictures: Sequence[Picture],
    runs: int | None = None,
    **overrides: Unpack[Overrides],
) -> Latency:
    """Time `runs` calls, or three seconds of them, going round `pictures`, decoded beforehand.

    The first call, which may compile and capture, is reported apart, and a warm-up follows it.
    """
    if runs is not None:
        require_count("runs", runs, 10_000_000)
    frames = list(as_frames(pictures))
    if not frames:
        raise PictureError("There are no pictures to time.")
    source = cycle(frames)

    def call() -> tuple[float, list[Detections]]:
        batch = list(islice(source, detector.batch_size))
        started = perf_counter()
        found = detector.batch(batch, **overrides)
        return perf_counter() - started, found

    first, _ = call()
    warm_ups, end = 0, perf_counter() + _WARM_UP_SECONDS
    while warm_ups < _LEAST_WARM_UPS or perf_counter() < end:
        call()
        warm_ups += 1

    source = cycle(frames)
    totals: list[float] = []
    stages: list[Stages] = []
    boxes, end = 0, perf_counter() + (0 if runs else _SECONDS)
    with metering() as watts:
        while len(totals) < (runs or _LEAST_RUNS) or perf_counter() < end:
            seconds, found = call()
            totals.append(seconds)
            stages.append(found[0].stages)
            boxes += sum(map(len, found))

    timed = len(totals) * detector.batch_size
    sizes = {Size(*frame.shape[:2]) for frame in frames[:timed]}
    canvases = {detector.spec.recipe.place(size, detector.canvas).canvas for size in sizes}
    conditions = {
        "trained": detector.spec.trained,
        "backend": detector.backend,
        "precision": detector.precision,
        "device": detector.device,
        "host": _host(),
        "power_mode": power_mode(),
        "batch": detector.batch_size,
        "pictures": min(len(frames), timed),
        "frame_sizes": list(map(str, sorted(sizes))),
        "canvases": list(map(str, sorted(canvases))),
        "thresholds": asdict(detector.thresholds_for(**overrides)),
        "boxes_per_picture": boxes / timed,
    }
    by_stage = dict(
        zip(Stages._fields, map(Percentiles.of, zip(*stages, strict=True)), strict=True)
    )
    return Latency(
        timed / sum(totals),
        Percentiles.of(totals),
        by_stage,
        first * 1000,
        len(totals),
        conditions,
        float(np.mean(watts)) if watts else None,
    )


def race(detectors: Sequence[Detector], frames: Sequence[Frame]) -> list[float]:
    """Each one's median in milliseconds. They take turns, so that all meet the same machine."""
    times: list[list[float]] = [[] for _ in detectors]
    for _ in range(3):
        for detector, own in zip(detectors, times, strict=True):
            sleep(0.1)  # until the other's threads stop spinning
            detector(frames[0])
            for frame in frames:
                started = perf_counter()
                detector(frame)
                own.append(perf_counter() - started)
    return [Percentiles.of(own).p50 for own in times]


def _host() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {os.cpu_count()} logical cores"
