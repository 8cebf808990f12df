"""A detector against labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import Unpack

from boxforge.errors import LabelError
from boxforge.files import StrPath
from boxforge.measure.labels import Labelled, read_labels
from boxforge.measure.precision import CocoPrecision, Scene, coco_precision, voc_precision
from boxforge.progress import track
from boxforge.runtime.detector import Detector, Overrides
from boxforge.spec import Thresholds

log = logging.getLogger(__name__)

# Darknet's list of COCO's classes keeps VOC's words for them.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class Accuracy(CocoPrecision):
    voc_map_11_point: float
    voc_map_all_point: float
    by_class: dict[str, dict[str, float]]
    pictures: int
    objects: int
    unknown_classes: list[str]
    """Those in the labels that the model does not have. They are left out."""
    thresholds: Thresholds

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def evaluate(
    detector: Detector,
    images: StrPath | Sequence[StrPath] | None,
    labels: StrPath,
    *,
    rename: Mapping[str, str] | None = None,
    **overrides: Unpack[Overrides],
) -> Accuracy:
    """COCO AP and VOC mAP, by default at the thresholds of the model's own validation.

    Classes are matched by name; `rename` maps a label's name to the model's.
    """
    names = detector.spec.names
    labelled = read_labels(labels, images, names, rename)
    class_ids, unknown = match_classes(labelled, names)
    thresholds = validation_thresholds(detector, **overrides)
    scenes = find_scenes(detector, labelled, class_ids, thresholds)
    (coco, coco_by_class), voc = coco_precision(scenes), voc_precision(scenes)
    counted = np.concatenate([scene.class_ids[~scene.ignored] for scene in scenes])
    by_class = {
        names[c]: {
            "objects": int((counted == c).sum()),
            "ap": ap,
            "voc_11_point": voc[c][0],
            "voc_all_point": voc[c][1],
        }
        for c, ap in coco_by_class.items()
    }
    eleven, every = np.mean(list(voc.values()), axis=0).tolist()
    return Accuracy(
        **vars(coco),
        voc_map_11_point=eleven,
        voc_map_all_point=every,
        by_class=by_class,
        pictures=len(scenes),
        objects=len(counted),
        unknown_classes=unknown,
        thresholds=thresholds,
    )


def validation_thresholds(detector: Detector, **overrides: Unpack[Overrides]) -> Thresholds:
    defaults = replace(detector.spec.validation, max_detections=detector.thresholds.max_detections)
    given: Any = asdict(defaults) | {
        k: value for k, value in overrides.items() if value is not None
    }
    return detector.thresholds_for(**given)


def match_classes(
    labelled: Sequence[Labelled], names: Sequence[str]
) -> tuple[dict[str, int], list[str]]:
    """The model's id for each name in the labels, and the names for which it has none."""
    by_key = {class_key(name): index for index, name in enumerate(names)}
    exact = {name: index for index, name in enumerate(names)}
    used = {label.name for each in labelled for label in each.labels}
    found = {u: exact.get(u, by_key.get(class_key(u))) for u in sorted(used)}
    class_ids = {name: index for name, index in found.items() if index is not None}
    unknown = [name for name in found if name not in class_ids]
    if not any(
        label.name in class_ids and not label.ignored for each in labelled for label in each.labels
    ):
        raise LabelError(
            f"The labels ({', '.join(list(found)[:4])}, ...) "
            f"and the model ({', '.join(names[:4])}, ...) "
            "have no class in common. Export with --names, or map them with --rename LABEL=MODEL."
        )
    if unknown:
        log.warning(
            "The model has no class for these labels, which are left out: %s", ", ".join(unknown)
        )
    return class_ids, unknown


def find_scenes(
    detector: Detector,
    labelled: Sequence[Labelled],
    class_ids: Mapping[str, int],
    thresholds: Thresholds,
) -> list[Scene]:
    paths = (each.path for each in track(labelled, f"Detecting in {detector.precision}"))
    scenes, clipped, resized = [], 0, []
    for each, found in zip(labelled, detector.batch(paths, **asdict(thresholds)), strict=True):
        if each.size not in (None, (found.width, found.height)):
            resized.append(
                f"{each.path.name} is {found.width} by {found.height} when upright, "
                f"but its labels say {each.size}"
            )
        labels, count = each.in_pixels(found.width, found.height)
        labels, clipped = [label for label in labels if label.name in class_ids], clipped + count
        boxes = np.array([label.box for label in labels]).reshape(-1, 4)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        scenes.append(
            Scene(
                boxes,
                np.array([class_ids[label.name] for label in labels], np.int32),
                np.array([label.ignored for label in labels], bool),
                np.array([label.area or area for label, area in zip(labels, areas, strict=True)]),
                found,
            )
        )
    if len(resized) > len(scenes) / 2:
        raise LabelError(f"The labels were made for pictures of another size: {resized[0]}.")
    if resized:
        log.warning("%d pictures differ in size from their labels: %s.", len(resized), resized[0])
    if clipped:
        log.warning(
            "%d labelled boxes passed the picture's edge a little, and were clipped.", clipped
        )
    return scenes


def class_key(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.casefold())) or name
    return _SYNONYMS.get(plain, plain)
