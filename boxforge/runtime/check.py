"""Prove, on detections, that a converted model still is its source.

Rounding can swap two near-equal boxes and so change what NMS keeps. The networks are therefore
compared with NMS off and no score threshold, which also leaves boxes to compare on any picture.
NMS is then checked on its own, against the candidates that it was given.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxforge.errors import CheckError, PictureError
from boxforge.files import StrPath
from boxforge.overlap import iou
from boxforge.recipe import Placement, Size
from boxforge.runtime.backends.base import Backend, Placed
from boxforge.runtime.picture_files import find_pictures
from boxforge.runtime.pictures import Frame, as_frame
from boxforge.runtime.preprocess import resize
from boxforge.spec import Precision, Spec, Thresholds

log = logging.getLogger(__name__)

MAX_PICTURES = 8
TIED_PROPOSALS = 0.2
"""The share of a Faster R-CNN's boxes that may differ, since its proposals' NMS cannot be off."""
_COMPARED = 50  # of each side's best candidates, sought among all of the other's
_PROPOSALS = 64
_SCORE_NOISE = 1e-6  # ONNX Runtime's sigmoid is an approximation, which reaches zero


class Tolerance(NamedTuple):
    score: float
    """As a share of the score, so that it means as much for faint boxes as for sure ones."""
    box: float
    """As a share of the box's longer side, or of 100 px for a smaller box."""
    unmatched: float
    """The share of boxes that may lie outside the two above."""


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(score=0.005, box=0.002, unmatched=0.0),
    "fp16": Tolerance(score=0.1, box=0.03, unmatched=0.1),
    "bf16": Tolerance(score=0.3, box=0.05, unmatched=0.2),
    "int8": Tolerance(score=0.4, box=0.08, unmatched=0.4),
}


@dataclass(frozen=True)
class Agreement:
    pictures: int
    compared: int
    matched: int
    box_error: float
    """The largest among the matched boxes, in the canvas's pixels."""
    score_error: float

    def __str__(self) -> str:
        return (
            f"{self.matched} of {self.compared} boxes on {self.pictures} "
            f"picture{'s' * (self.pictures != 1)} agree, within {self.box_error:.2g} px and "
            f"{self.score_error:.1g} in score"
        )


class _Boxes(NamedTuple):
    corners: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]


def check_frames(images: StrPath | Sequence[StrPath] = ()) -> list[Frame]:
    """Up to `MAX_PICTURES` of the user's pictures, evenly spaced; or else two generated ones."""
    paths = find_pictures(images)
    if not paths:
        return [probe(Size(480, 640)), probe(Size(500, 333))]
    frames = []
    for path in paths[:: -(-len(paths) // MAX_PICTURES)]:
        try:
            frames.append(as_frame(path))
        except PictureError as error:
            log.warning("%s It is skipped.", error)
    return frames or [as_frame(paths[0])]  # which raises


def probe(size: Size) -> Frame:
    """A seeded picture with shapes and texture at several scales."""
    random = np.random.default_rng(size)
    frame = cv2.resize(random.integers(40, 216, (4, 5, 3), np.uint8), size[::-1])
    for _ in range(24):
        centre = random.integers(0, size[::-1]).tolist()
        axes = random.integers(4, min(size) // 4 + 5, 2).tolist()
        colour = random.integers(0, 256, 3).tolist()
        cv2.ellipse(frame, centre, axes, random.uniform(0, 180), 0, 360, colour, cv2.FILLED)
    return np.asarray(cv2.add(frame, random.integers(0, 24, frame.shape, np.uint8)), np.uint8)


def check(
    tested: Backend, reference: Backend, frames: Sequence[Frame], slots: int = 300
) -> Agreement:
    """Raise CheckError unless `tested` finds what `reference` finds, on the same canvas."""
    tolerance = TOLERANCES[tested.precision]
    if tested.spec.regions and not tested.spec.regions.given:
        tolerance = tolerance._replace(unmatched=max(tolerance.unmatched, TIED_PROPOSALS))
    everything = Thresholds(score=0.0, iou=1.0, max_detections=min(slots, 300))
    compared, errors = 0, []
    recipe = tested.spec.recipe
    for index, picture in enumerate(frames):
        # Resized once for both: builds of OpenCV differ in the last bit, and faint scores feel it.
        placement = recipe.place(Size(*picture.shape[:2]), tested.canvas)
        frame = resize(picture, placement.resized, recipe.interpolation)
        placement = placement._replace(picture=placement.resized)
        placed = Placed(frame, placement, _random_proposals(tested.spec, placement))
        batch = 1 if index else tested.batch  # each batch size has a graph of its own
        ours = _run(tested, placed, everything, batch)
        theirs = _run(reference, placed, everything, 1)
        for sought, among in ((ours, theirs), (theirs, ours)):
            full = len(among.scores) == everything.max_detections
            count, found = _match(sought, among, full, tolerance)
            compared += count
            errors += found
        kept = _run(tested, placed, replace(everything, iou=0.5), batch)
        _check_nms(tested, ours, kept)

    if not compared:
        raise CheckError(
            "The model finds nothing at all in the pictures that check it, so nothing is proven. "
            "Give some in which it finds objects, with --images."
        )
    if len(errors) < compared * (1 - tolerance.unmatched):
        remedy = "Try precision fp32." if tested.precision != "fp32" else "Please report this."
        raise CheckError(
            f"The model on {tested.name} in {tested.precision} differs from {reference.name}: "
            f"only {len(errors)} of {compared} boxes agree within {tolerance.score:.1%} of their "
            f"score and {tolerance.box:.1%} of their size. {remedy}"
        )
    box_error, score_error = np.max(errors, axis=0).tolist()
    return Agreement(len(frames), compared, len(errors), box_error, score_error)


def _random_proposals(spec: Spec, placement: Placement) -> NDArray[np.float32] | None:
    if not spec.proposals_per_run:
        return None
    count, random = min(spec.proposals_per_run, _PROPOSALS), np.random.default_rng(0)
    corners = np.sort(random.random((count, 2, 2)), axis=1) * placement.resized[::-1]
    return np.add(corners, (placement.left, placement.top), dtype=np.float32).reshape(-1, 4)


def _run(backend: Backend, placed: Placed, thresholds: Thresholds, batch: int) -> _Boxes:
    """The frame comes last in its batch, after negatives of itself."""
    assert isinstance(placed.frame, np.ndarray)
    backend.stage([placed._replace(frame=~placed.frame)] * (batch - 1) + [placed], thresholds)
    outputs = backend.infer()
    backend.require_finite(outputs)
    kept = (-1, slice(outputs.counts[-1]))
    return _Boxes(
        outputs.boxes[kept].copy(), outputs.scores[kept].copy(), outputs.class_ids[kept].copy()
    )


def _match(
    sought: _Boxes, among: _Boxes, full: bool, tolerance: Tolerance
) -> tuple[int, list[tuple[float, float]]]:
    """How many boxes were sought, and the box and score errors of those that were found."""
    count, errors = 0, []
    end = among.scores[-1] if full else 0
    for box, score, class_id in list(zip(*sought, strict=True))[:_COMPARED]:
        box_errors = np.abs(among.corners - box).max(axis=1)
        score_errors = np.abs(among.scores - score)
        slack = tolerance.score * score + _SCORE_NOISE
        near = box_errors <= tolerance.box * max(*(box[2:] - box[:2]), 100)
        near &= (score_errors <= slack) & (among.class_ids == class_id)
        if near.any():
            twin = np.where(near, box_errors, np.inf).argmin()
            errors.append((box_errors[twin], score_errors[twin]))
        elif abs(score - end) <= slack:
            continue  # its twin may lie just past the end of the other list
        count += 1
    return count, errors


def _check_nms(backend: Backend, candidates: _Boxes, kept: _Boxes) -> None:
    """A candidate must be kept exactly if no better kept box of its class overlaps it by 0.5."""
    same_class = candidates.class_ids[:, None] == candidates.class_ids
    overlap = np.tril(iou(candidates.corners[:, None], candidates.corners) * same_class, -1)
    rows, kept_rows = (np.column_stack(side) for side in (candidates, kept))
    identical = (rows[:, None] == rows).all(axis=2)
    is_kept = (rows[:, None] == kept_rows).all(axis=2).any(axis=1)
    is_kept &= ~np.tril(identical & (overlap > 0.5), -1).any(axis=1)  # only the first of twins
    worst = (overlap * is_kept).max(axis=1, initial=0)
    if np.where(is_kept, worst > 0.501, worst < 0.499).any():
        raise CheckError(f"NMS on {backend.name} kept the wrong boxes. Please report this.")
