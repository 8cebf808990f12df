"""Measure a calibrated file on the pictures that the search did not use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from boxforge.calib.drift import Drift
from boxforge.calib.estimate import SHARE_LOST_PER_DRIFT, Loss, from_drift, jackknife
from boxforge.calib.result import LayerResult, PatternResult, Speed
from boxforge.calib.sample import Sample
from boxforge.calib.search import Search
from boxforge.errors import CheckError, LabelError
from boxforge.measure import Comparison, compare
from boxforge.measure.accuracy import find_scenes, match_classes, validation_thresholds
from boxforge.measure.labels import Labelled
from boxforge.measure.latency import race
from boxforge.measure.precision import Scene, coco_precision
from boxforge.progress import track
from boxforge.recipe import Size
from boxforge.runtime.detector import Detector
from boxforge.runtime.options import BackendName
from boxforge.runtime.pictures import Frame
from boxforge.runtime.proposals import Proposer
from boxforge.runtime.selective_search import selective_search
from boxforge.spec import Pattern


@dataclass(frozen=True)
class Judge:
    model: Path
    canvas: Size | None
    drift: Drift
    samples: Sequence[Sample]
    labelled: Sequence[Labelled]
    ap: float

    def detectors(self, pattern: Pattern) -> tuple[Detector, Detector]:
        """FP32 and INT8, on the same canvas."""
        backend: BackendName = "onnxruntime" if pattern == "cpu" else "simulation"
        int8 = self._open(backend, "int8", self.canvas)
        return self._open("onnxruntime", "fp32", int8.canvas), int8

    def _open(self, backend: BackendName, precision: Any, size: Size | None) -> Detector:
        return Detector(
            self.model,
            backend=backend,
            precision=precision,
            size=size,
            device="cpu",
            proposer=self._proposer,
        )

    @cached_property
    def _proposer(self) -> Proposer | None:
        """Selective search is slow, so each picture is searched once, and for one run's worth."""
        if not (most := self.drift.spec.proposals_per_run):
            return None
        known = {hash(sample.frame().tobytes()): sample.proposals() for sample in self.samples}

        def propose(frame: Frame) -> Any:
            if (key := hash(frame.tobytes())) not in known:
                known[key] = selective_search(frame, most)
            return known[key]

        return propose

    def assess(self, search: Search) -> PatternResult:
        fp32, int8 = self.detectors(search.pattern)
        if self.labelled:
            loss = self._labelled_loss(fp32, int8)
        else:
            drifts = self.drift.measure(search.plan, search.pattern, self.samples)
            loss = from_drift(drifts, self.drift.evidence(self.samples), self.ap)
        layers = self._layers(search)
        return PatternResult(search.method, search.share, layers, loss, self._agreement(fp32, int8))

    def speed(self) -> Speed:
        """On the backend that a `Detector` takes by default."""
        sample = self.samples[0]
        both = [self._open("auto", each, sample.placement.canvas) for each in ("auto", "int8")]
        return Speed(both[0].precision.upper(), *race(both, [sample.frame()] * 8))

    def worst_first(self, search: Search) -> list[Sample]:
        drifts = self.drift.measure(search.plan, search.pattern, self.samples)
        return [self.samples[index] for index in np.argsort(-drifts)]

    def _agreement(self, fp32: Detector, int8: Detector) -> Comparison | None:
        frames = (sample.frame() for sample in track(self.samples, f"Comparing on {int8.backend}"))
        try:
            return compare(int8, fp32, frames)
        except CheckError:  # nothing passes the default score
            return None

    def _labelled_loss(self, fp32: Detector, int8: Detector) -> Loss:
        both = _scenes(fp32, self.labelled), _scenes(int8, self.labelled)

        def points(chosen: Sequence[int]) -> float:
            before, after = (
                coco_precision([side[index] for index in chosen])[0].ap for side in both
            )
            return 100 * (before - after)

        return jackknife(points, len(self.labelled))

    def _layers(self, search: Search) -> list[LayerResult]:
        points = {
            name: SHARE_LOST_PER_DRIFT * drift * self.ap / len(unit)
            for unit, drift in search.sensitivities.items()
            for name in unit
        }
        results = []
        for layer in search.material.layers:
            name, share = layer.name, search.material.share([layer.name])
            reason = search.barred.get(name)
            if not reason and name not in search.plan.layers:
                reason = f"alone it would lose {points[name]:.3f} points"
            results.append(
                LayerResult(name, layer.weights.shape, share, points.get(name), not reason, reason)
            )
        return results


def labelled_ap(model: Path, canvas: Size | None, labelled: Sequence[Labelled]) -> float:
    with Detector(model, backend="onnxruntime", device="cpu", size=canvas) as fp32:
        ap = 100 * coco_precision(_scenes(fp32, labelled))[0].ap
    if ap <= 1:
        raise LabelError(
            f"The FP32 model scores an AP of {ap:.1f} on these labels, so they cannot show a loss. "
            "Check that they belong to these pictures and classes, or leave out --labels."
        )
    return ap


def _scenes(detector: Detector, labelled: Sequence[Labelled]) -> list[Scene]:
    class_ids, _ = match_classes(labelled, detector.spec.names)
    return find_scenes(detector, labelled, class_ids, validation_thresholds(detector))
