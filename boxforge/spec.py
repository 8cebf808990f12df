"""What a model file says about itself, and the names of its inputs and outputs."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from boxforge.errors import ModelError, OptionError
from boxforge.recipe import Recipe, require_count

FORMAT_VERSION = 1
METADATA_KEY, RAW_METADATA_KEY = "boxforge", "boxforge.raw"
MAX_DETECTIONS = MAX_PROPOSALS = 100_000

EnginePrecision = Literal["fp32", "fp16", "int8"]
Precision = Literal[EnginePrecision, "bf16"]
Pattern = Literal["tensorrt", "cpu"]
"""The Q/DQ patterns that an INT8 plan becomes."""
RangeMethod = Literal["minmax", "percentile", "entropy", "mse"]
YoloArchitecture = Literal["yolov1", "fast-yolo", "yolov2", "yolov3", "yolov3-tiny"]
RcnnArchitecture = Literal[
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_vgg16",
]
Architecture = Literal[YoloArchitecture, RcnnArchitecture]

IMAGES = "images"
PIXELS = "pixels"
"""The images before they are normalised, where a backend takes them so."""
VALID_SIZE = "valid_size"
PROPOSALS = "proposals"
THRESHOLD_INPUTS = {
    "score": "float32",
    "iou": "float32",
    "max_detections": "int32",
    "agnostic": "int32",
    "best_class_only": "int32",
}
"""Fields of `Thresholds`, each an input of shape [1], in the order that NMS takes them."""
PROPOSAL_SCORE = "proposal_score"
ALL_THRESHOLDS = THRESHOLD_INPUTS | {PROPOSAL_SCORE: "float32"}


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
    proposal_score: float = 0.0
    """A Faster R-CNN's proposal must be at least this likely to be an object."""

    def __post_init__(self) -> None:
        for name in ("score", "iou", PROPOSAL_SCORE):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise OptionError(f"{name} must be a number from 0 to 1, not {value!r}.")
        require_count("max_detections", self.max_detections, MAX_DETECTIONS)
        for name in ("agnostic", "best_class_only"):
            if getattr(self, name) not in (True, False):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def __str__(self) -> str:
        one_label = self.agnostic or self.best_class_only
        return ", ".join(
            [
                f"score {self.score:g}",
                f"IoU {self.iou:g}" + " across classes" * bool(self.agnostic)
                if self.iou < 1
                else "no NMS",
                "best class only" if one_label else "every class of a box",
                f"at most {self.max_detections}",
                *[f"proposals from {self.proposal_score:g}"] * (self.proposal_score > 0),
            ]
        )


@dataclass(frozen=True)
class Regions:
    """Where the second stage of an R-CNN gets its proposals."""

    most: int
    """For one picture: from its own network, or else from selective search."""
    given: bool = False
    """Whether they are an input of the graph."""
    chunk: int | None = None
    """If they go through a part at a time, the size of a part."""

    def __post_init__(self) -> None:
        require_count("proposals", self.most, MAX_PROPOSALS)
        if self.chunk is not None:
            require_count("chunk", self.chunk, MAX_PROPOSALS)

    def __str__(self) -> str:
        source = "given, or by selective search" if self.given else "by its own network"
        return f"up to {self.most}, {source}" + f"; {self.chunk} at a time" * bool(self.chunk)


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
    regions: Regions | None = None
    entry: str | None = None
    """Which of the checkpoint's sets of weights was taken."""
    assumed: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Settings that the checkpoint did not hold, and that the user did not give."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(map(str, self.names)))
        object.__setattr__(self, "family", str(self.family))

    @property
    def proposals_per_run(self) -> int | None:
        """For each picture, if the graph takes them as an input."""
        regions = self.regions
        return regions.chunk or regions.most if regions and regions.given else None

    @property
    def region_inputs(self) -> list[str]:
        """What the graph takes after `valid_size` and before the thresholds of NMS."""
        return [PROPOSALS if self.regions.given else PROPOSAL_SCORE] if self.regions else []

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
            parts["regions"] = Regions(**fields["regions"]) if fields.get("regions") else None
            plain = {
                name: fields[name] for name in ("family", "names", "batches", "trained", "int8")
            }
            plain |= {"entry": fields.get("entry"), "assumed": dict(fields.get("assumed", {}))}
            if not (isinstance(plain["names"], list | tuple) and plain["names"]):
                raise TypeError("names must be a list")
            return cls(recipe=Recipe(**fields["recipe"]), **parts, **plain)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise _damaged(origin, error) from error

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], origin: object) -> "Spec":
        if RAW_METADATA_KEY in metadata:
            raise ModelError(f"{origin} is a raw graph, for other servers. Give the model itself.")
        if METADATA_KEY not in metadata:
            raise ModelError(
                f"{origin} was not written by boxforge, so its classes, preprocessing and output "
                f"layout are unknown. State them once: "
                f"boxforge export {origin} --layout ... --resize ..."
            )
        try:
            return cls.from_dict(json.loads(metadata[METADATA_KEY]), origin)
        except (ValueError, RecursionError) as error:
            raise _damaged(origin, error) from error


def _damaged(origin: object, error: Exception) -> ModelError:
    return ModelError(f"The spec in {origin} is damaged ({error!r}). Export the model again.")
