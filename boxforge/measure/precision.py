"""Average precision, as COCO and as VOC define it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxforge.detections import Detections
from boxforge.overlap import iou


class Scene(NamedTuple):
    """One picture's truth beside what was found in it. Both use the same class ids."""

    boxes: NDArray[Any]
    class_ids: NDArray[Any]
    ignored: NDArray[np.bool_]
    areas: NDArray[Any]
    found: Detections


@dataclass(frozen=True)
class CocoPrecision:
    """In 0..1, and None where there is no such object."""

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


def coco_precision(scenes: Sequence[Scene]) -> tuple[CocoPrecision, dict[int, float]]:
    """Overall, and the AP of each class."""
    from faster_coco_eval import COCO, COCOeval_faster

    classes = sorted({c for scene in scenes for c in scene.class_ids[~scene.ignored].tolist()})
    truths, results = [], []
    for image, scene in enumerate(scenes):
        truths += _entries(
            image, scene.boxes, scene.class_ids, area=scene.areas, iscrowd=scene.ignored.astype(int)
        )
        found = scene.found[np.isin(scene.found.class_ids, classes)]
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1)
        results += _entries(
            image,
            found.boxes,
            found.class_ids,
            area=areas,
            score=found.scores,
            iscrowd=found.class_ids * 0,
        )
    shared = {
        "images": [{"id": i} for i in range(len(scenes))],
        "categories": [{"id": c} for c in classes],
    }
    sides = [
        COCO(
            {**shared, "annotations": [entry | {"id": i} for i, entry in enumerate(side, start=1)]}
        )
        for side in (truths, results)
    ]
    evaluation = COCOeval_faster(*sides, "bbox", print_function=lambda *words: None)
    evaluation.evaluate()
    evaluation.accumulate()
    # [IoU thresholds, recalls, classes, sizes], at 100 detections; -1 where there is no object.
    table = np.asarray(evaluation.eval["precision"])[..., -1]
    ap, ap50, ap75 = (_mean(table[at, :, :, 0]) or 0.0 for at in (slice(None), 0, 5))
    small, medium, large = (_mean(table[..., size]) for size in (1, 2, 3))
    by_class = {c: _mean(table[:, :, index, 0]) or 0.0 for index, c in enumerate(classes)}
    return CocoPrecision(ap, ap50, ap75, small, medium, large), by_class


def voc_precision(scenes: Sequence[Scene]) -> dict[int, tuple[float, float]]:
    """For each class, at IoU 0.5: VOC2007's 11-point AP, and the later all-point AP."""
    marked = np.concatenate([_mark(scene) for scene in scenes])
    marked = marked[np.argsort(-marked[:, 1], kind="stable")]
    counted = np.concatenate([scene.class_ids[~scene.ignored] for scene in scenes])
    by_class = {}
    for class_id, objects in zip(*np.unique(counted, return_counts=True), strict=True):
        hits = marked[marked[:, 0] == class_id, 2]
        recall = hits.cumsum() / objects
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        eleven = envelope[np.searchsorted(recall, np.arange(11) / 10)].mean()
        by_class[int(class_id)] = float(eleven), float(hits @ envelope[:-1] / objects)
    return by_class


def _mark(scene: Scene) -> NDArray[np.float64]:
    """Class, score and whether it is a hit, for each detection that meets no ignored box."""
    found, hits, counts = scene.found, np.zeros(len(scene.found)), np.ones(len(scene.found), bool)
    if len(scene.boxes):
        overlaps = iou(found.boxes[:, None], scene.boxes) * (
            found.class_ids[:, None] == scene.class_ids
        )
        (close,) = np.nonzero(overlaps.max(axis=1) >= 0.5)
        nearest = overlaps[close].argmax(axis=1)
        hits[close[np.unique(nearest, return_index=True)[1]]] = 1  # the best of each object's
        counts[close] = ~scene.ignored[nearest]
    return np.column_stack([found.class_ids, found.scores, hits])[counts]


def _entries(
    image: int, boxes: NDArray[Any], class_ids: NDArray[Any], **more: NDArray[Any]
) -> list[dict[str, Any]]:
    columns = {
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
        "category_id": class_ids,
        **more,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


def _mean(values: NDArray[Any]) -> float | None:
    known = values[values >= 0]
    return float(known.mean()) if known.size else None
