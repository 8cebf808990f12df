"""One detector against another, with no labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from typing_extensions import Unpack

from boxforge.detections import Detections
from boxforge.errors import CheckError, OptionError
from boxforge.measure.accuracy import class_key
from boxforge.measure.precision import Scene, coco_precision
from boxforge.overlap import iou
from boxforge.runtime.detector import Detector, Overrides
from boxforge.runtime.pictures import Picture, as_frames

_FRAMES_IN_A_TURN = 8


@dataclass(frozen=True)
class Tally:
    """Of the boxes above one score. Twins have one class, and overlap by at least a half."""

    score: float
    kept: int
    lost: int
    gained: int


@dataclass(frozen=True)
class Comparison:
    pictures: int
    ap: float
    """COCO AP in 0..1, with the reference's detections as the truth."""
    ap50: float
    tallies: list[Tally]
    score_drift: float
    """The mean change in score from a reference box to its twin, however faint that is."""
    score_drift_size: float
    """The mean size of that change."""
    mean_iou: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare(
    tested: Detector,
    reference: Detector,
    pictures: Iterable[Picture],
    **overrides: Unpack[Overrides],
) -> Comparison:
    """Both run at the reference's thresholds. Classes are matched by name."""
    ours = {class_key(name): index for index, name in enumerate(reference.spec.names)}
    renumbered = np.array([ours.get(class_key(name), -1) for name in tested.spec.names], np.int32)
    if tested.spec.names == reference.spec.names:
        renumbered = np.arange(len(renumbered), dtype=np.int32)
    if renumbered.max() < 0:
        raise OptionError("The two models have no class name in common.")
    thresholds = reference.thresholds_for(**overrides)
    slots = min(thresholds.max_detections, tested.thresholds.max_detections)
    faint = asdict(replace(thresholds, score=thresholds.score / 25, max_detections=slots))
    pairs = []
    for theirs, found in _in_turns(reference, tested, pictures, faint):
        found = replace(
            found, class_ids=renumbered[found.class_ids], class_names=theirs.class_names
        )
        pairs.append((found[found.class_ids >= 0], theirs[np.isin(theirs.class_ids, renumbered)]))
    return _summary(pairs, thresholds.score)


def _in_turns(
    first: Detector, second: Detector, pictures: Iterable[Picture], thresholds: dict[str, Any]
) -> Iterator[tuple[Detections, Detections]]:
    """Each runs several frames in a row, since its threads go on spinning while the other runs."""
    frames = map(np.copy, as_frames(pictures))  # a generator may refill one buffer
    while some := list(islice(frames, _FRAMES_IN_A_TURN)):
        yield from zip(
            first.batch(some, **thresholds), second.batch(some, **thresholds), strict=True
        )


def _summary(pairs: Sequence[tuple[Detections, Detections]], score: float) -> Comparison:
    scenes, twins = [], []
    for found, theirs in pairs:
        truth = theirs[theirs.scores > score]
        areas = (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(axis=1)
        scenes.append(Scene(truth.boxes, truth.class_ids, np.zeros(len(truth), bool), areas, found))
        twins += _twins(found, truth)
    if not any(len(scene.boxes) for scene in scenes):
        raise CheckError(
            f"The reference finds nothing above score {score:g}, so there is nothing to compare. "
            "Lower --score, or give other pictures."
        )
    tallies = []
    for level in sorted({score, max(score, 0.5)}):
        sure = [[side[side.scores > level] for side in pair] for pair in pairs]
        kept = sum(len(_twins(*pair)) for pair in sure)
        ours, reference = (sum(len(pair[side]) for pair in sure) for side in (0, 1))
        tallies.append(Tally(level, kept, reference - kept, ours - kept))
    changes, overlaps = np.array(twins or [(0.0, 0.0)]).T
    precision, _ = coco_precision(scenes)
    means = (float(values.mean()) for values in (changes, np.abs(changes), overlaps))
    return Comparison(len(pairs), precision.ap, precision.ap50, tallies, *means)


def _twins(found: Detections, truth: Detections) -> list[tuple[float, float]]:
    """The change in score and the overlap of each pair, the closest pairs first."""
    overlaps = iou(truth.boxes[:, None], found.boxes) * (
        truth.class_ids[:, None] == found.class_ids
    )
    twins = []
    while overlaps.size and overlaps.max() >= 0.5:
        row, column = divmod(int(overlaps.argmax()), len(found))
        twins.append(
            (float(found.scores[column] - truth.scores[row]), float(overlaps[row, column]))
        )
        overlaps[row] = overlaps[:, column] = 0
    return twins
