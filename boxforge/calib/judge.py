"""Measure a calibrated file on the pictures that the search did not use."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from boxforge.calib.estimate import Loss, jackknife
from boxforge.calib.sample import Sample
from boxforge.errors import CheckError
from boxforge.measure import Comparison, compare
from boxforge.measure.accuracy import find_scenes, match_classes, validation_thresholds
from boxforge.measure.labels import Labelled
from boxforge.measure.precision import Scene, coco_precision
from boxforge.progress import track
from boxforge.recipe import Size
from boxforge.runtime.detector import Detector
from boxforge.spec import Pattern


def detectors(model: Path, pattern: Pattern, size: Size | None) -> tuple[Detector, Detector]:
    """INT8 and FP32, on the same canvas."""
    open_model = partial(Detector, model, backend="onnxruntime")
    int8 = open_model(
        precision="int8", size=size, backend="onnxruntime" if pattern == "cpu" else "simulation"
    )
    return int8, open_model(size=int8.canvas)


def agreement(int8: Detector, fp32: Detector, samples: Sequence[Sample]) -> Comparison | None:
    with suppress(CheckError):
        return compare(
            int8,
            fp32,
            (sample.frame() for sample in track(samples, f"Comparing on {int8.backend}")),
        )
    return None


def scenes(detector: Detector, labelled: Sequence[Labelled]) -> list[Scene]:
    class_ids, _ = match_classes(labelled, detector.spec.names, {})
    return find_scenes(detector, labelled, class_ids, validation_thresholds(detector))


def labelled_loss(int8: Detector, fp32: Detector, labelled: Sequence[Labelled]) -> Loss:
    both = scenes(fp32, labelled), scenes(int8, labelled)

    def points(chosen: Sequence[int]) -> float:
        before, after = (coco_precision([side[index] for index in chosen]).ap for side in both)
        return 100 * (before - after)

    return jackknife(points, len(labelled))
