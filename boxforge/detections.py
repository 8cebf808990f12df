"""What a detector found in one picture."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxforge.errors import OptionError, UnavailableError


class Detection(NamedTuple):
    box: tuple[float, float, float, float]
    score: float
    class_id: int
    name: str


class Stages(NamedTuple):
    """Seconds. On a GPU, `prepare` only copies the frame: resizing is part of `infer`."""

    prepare: float
    infer: float
    finish: float


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best first. They slice like one: `found[found.scores > 0.5]`."""

    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2 in the picture's own pixels."""
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    class_names: tuple[str, ...] = field(repr=False)
    """Every class of the model, by id."""
    width: int
    height: int
    limit_reached: bool = False
    """Whether `max_detections` ended the search while weaker candidates were left."""
    source: str | None = None
    """From here on, for a stream only. Its source's name, without any password."""
    frame: int | None = None
    """The frame's number in its source, from 0. Dropped frames count."""
    time: float | None = None
    """Seconds into a file. For any other source, the Unix time at which the frame arrived."""
    dropped: int = 0
    """How many frames its source has dropped so far."""
    fps: float | None = None
    """The frame rate of a video file."""
    stages: Stages = field(default=Stages(0.0, 0.0, 0.0), repr=False)
    """How long the run that gave this result took. The images of one batch share a run."""

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[class_id] for class_id in self.class_ids.tolist()]

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        return map(Detection, boxes, self.scores.tolist(), self.class_ids.tolist(), self.names)

    def __getitem__(self, index: int | slice | list[int] | NDArray[Any]) -> "Detections":
        if isinstance(index, bool):  # what `found.names == "dog"` gives
            raise TypeError(
                '`names` is a list. Select with [name == "dog" for name in found.names].'
            )
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self, boxes=self.boxes[rows], scores=self.scores[rows], class_ids=self.class_ids[rows]
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, as `boxforge detect --json` prints them."""
        detections = [
            {
                "box": [round(edge, 2) for edge in found.box],
                "score": round(found.score, 6),
                "class_id": found.class_id,
                "name": found.name,
            }
            for found in self
        ]
        fields = {"width": self.width, "height": self.height, "detections": detections}
        if self.time is None:
            return fields
        where = {"source": self.source, "frame": self.frame, "time": round(self.time, 3)}
        return where | {"dropped": self.dropped} | fields

    def to_coco(self, image_id: int | str, categories: Mapping[str, int]) -> list[dict[str, Any]]:
        """Rows of a COCO results file. `categories` has the dataset's id for each class name.

        Those ids are seldom the model's: COCO's own run from 1 to 90, with gaps.
        """
        if unknown := sorted(set(self.names) - categories.keys()):
            raise OptionError(f"`categories` has no id for {', '.join(unknown)}.")
        return [
            {
                "image_id": image_id,
                "category_id": categories[name],
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
            }
            for (left, top, right, bottom), score, _, name in self
        ]

    def to_supervision(self) -> Any:
        """The same as a `supervision.Detections`, for its trackers and annotators."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise UnavailableError("This needs the package supervision.") from error
        return supervision.Detections(
            self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            data={"class_name": np.array(self.names, str)},
        )
