"""What a model file says about itself, and the names of its inputs and outputs."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from boxforge.errors import ModelError, OptionError
from boxforge.recipe import Recipe, require_count

FORMAT_VERSION = 1
METADATA_KEY = "boxforge"
MAX_DETECTIONS = 100_000

Precision = Literal["fp32", "fp16", "int8"]
Pattern = Literal["tensorrt", "cpu"]
"""The Q/DQ patterns that an INT8 plan becomes."""
RangeMethod = Literal["minmax", "percentile", "entropy", "mse"]
Architecture = Literal["yolov1", "fast-yolo", "yolov2", "yolov3", "yolov3-tiny"]

IMAGES = "images"
VALID_SIZE = "valid_size"
THRESHOLD_INPUTS = {
    "score": "float32",
    "iou": "float32",
    "max_detections": "int32",
    "agnostic": "int32",
    "best_class_only": "int32",
}
"""One input of shape [1] for each field of `Thresholds`, in the order that NMS takes them."""


def output_layout(slots: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each output's type and its shape for one picture, in the order that NMS gives them."""
    return {
        "count": ("int32", ()),
        "boxes": ("float32", (slots, 4)),
        "scores": ("float32", (slots,)),
        "class_ids": ("int32", (slots,)),
        "status": ("int32", (2,)),  # anything not finite; candidates that passed the score
    }


@dataclass(frozen=True)
class Thresholds:
    """What may change from one call to the next."""

    score: float = 0.25
    """A candidate must score strictly above this."""
    iou: float = 0.45
    """A better box suppresses one that it overlaps by strictly more than this; 1 turns NMS off."""
    max_detections: int = 300
    agnostic: bool = False
    """Boxes suppress one another across classes, and each carries only its best class."""
    best_class_only: bool = False

    def __post_init__(self) -> None:
        for name in ("score", "iou"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise OptionError(f"{name} must be a number from 0 to 1, not {value!r}.")
        require_count("max_detections", self.max_detections, MAX_DETECTIONS)

    def __str__(self) -> str:
        one_label = self.agnostic or self.best_class_only
        return ", ".join(
            [
                f"score {self.score:g}",
                f"IoU {self.iou:g}" + " across classes" * self.agnostic
                if self.iou < 1
                else "no NMS",
                "best class only" if one_label else "every class of a box",
                f"at most {self.max_detections}",
            ]
        )


@dataclass(frozen=True)
class Spec:
    """Everything that running a model needs besides its graph."""

    family: str
    names: tuple[str, ...]
    recipe: Recipe
    thresholds: Thresholds = Thresholds()
    validation: Thresholds = Thresholds(0.001, 0.6)
    """Those at which the source measures accuracy."""
    batches: bool = True
    """False if the graph takes only one picture at a time."""
    trained: bool = True
    """False if the weights are random, and good only for timing."""
    int8: str | None = None
    """What calibration found, in a line. The plan itself is in the graph."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(map(str, self.names)))

    def require_batch(self, batch: int) -> int:
        if batch > 1 and not self.batches:
            raise OptionError(
                "This model came from an ONNX file whose batch size is fixed at 1. "
                "For batches, export that file again with a dynamic batch axis."
            )
        return batch

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(self.to_dict(), ensure_ascii=False)}

    @classmethod
    def from_dict(cls, fields: Any, origin: object) -> "Spec":
        try:
            if fields["format"] > FORMAT_VERSION:
                raise ModelError(
                    f"{origin} has format version {fields['format']}, and this boxforge reads "
                    f"up to {FORMAT_VERSION}. Upgrade boxforge."
                )
            parts: Any = {name: Thresholds(**fields[name]) for name in ("thresholds", "validation")}
            plain = {
                name: fields[name] for name in ("family", "names", "batches", "trained", "int8")
            }
            return cls(recipe=Recipe(**fields["recipe"]), **parts, **plain)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(origin, error) from error

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], origin: object) -> "Spec":
        if METADATA_KEY not in metadata:
            raise ModelError(
                f"{origin} was not written by boxforge, so its classes, preprocessing and output "
                f"layout are unknown. State them once: "
                f"boxforge export {origin} --layout ... --resize ..."
            )
        try:
            return cls.from_dict(json.loads(metadata[METADATA_KEY]), origin)
        except json.JSONDecodeError as error:
            raise _damaged(origin, error) from error


def _damaged(origin: object, error: Exception) -> ModelError:
    return ModelError(f"The spec in {origin} is damaged ({error!r}). Export the model again.")
