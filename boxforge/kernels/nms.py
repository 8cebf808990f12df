"""Launches nms.cu."""

from abc import abstractmethod
from collections.abc import Sequence
from ctypes import Structure, c_int, c_void_p
from dataclasses import dataclass

from boxforge.errors import ModelError
from boxforge.kernels import cuda
from boxforge.kernels.compiler import kernel
from boxforge.kernels.operator import Buffer, Operator, Shape, offsets, pitch
from boxforge.spec import THRESHOLD_INPUTS, output_layout

TALLY_BYTES, KEY_BYTES, MAX_LEVELS, WINDOW = 16, 8, 8, 32768
SELECTION = ("windows", "kept_boxes", "kept_scores", "kept_labels")
"""The scratch memory that select.cuh needs."""


def selection_bytes(lists: int, slots: int) -> list[int]:
    """The size of each part of `SELECTION`, for this many lists of candidates."""
    return [lists * size for size in (2 * WINDOW * KEY_BYTES, slots * 16, slots * 4, slots * 4)]


class _Problem(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("boxes", *THRESHOLD_INPUTS, "tallies", "keys", *SELECTION)),
        *((name, c_int) for name in ("classes", "rows", "slots", "own_boxes")),
    )


class _Level(Structure):
    _fields_ = (
        ("map", c_void_p),
        *((name, c_int) for name in ("words", "cells", "anchors", "first_row")),
    )


class _Head(Structure):
    _fields_ = (("levels", _Level * MAX_LEVELS), ("count", c_int), ("objectness", c_int))


@dataclass(frozen=True)
class _Suppression(Operator):
    """From boxes, their scores in some form, and the thresholds to `spec.output_layout`."""

    file = "nms.cu"

    slots: int

    @abstractmethod
    def _classes(self, inputs: Sequence[Shape]) -> int: ...

    @abstractmethod
    def _collector(self, scores: Sequence[Buffer]) -> tuple[str, object]:
        """The kernel that finds the candidates, and the argument that gives it the scores."""

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return [dtype for dtype, _ in output_layout(self.slots).values()]

    def output_shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(inputs[0][0], *shape) for _, shape in output_layout(self.slots).values()]

    def workspace_bytes(self, inputs: Sequence[Shape]) -> int:
        return self._offsets(inputs)[-1]

    def enqueue(
        self, inputs: Sequence[Buffer], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        boxes, *scores = inputs[: -len(THRESHOLD_INPUTS)]
        shapes, batch, rows = [each.shape for each in inputs], boxes.shape[0], boxes.shape[-2]
        problem = _Problem(
            *(each.address for each in (boxes, *inputs[-len(THRESHOLD_INPUTS) :])),
            *(workspace + start for start in self._offsets(shapes)[:-1]),
            *(self._classes(shapes), rows, self.slots, len(boxes.shape) == 4),
        )
        cuda.clear(workspace, batch * TALLY_BYTES // 4, stream)
        name, source = self._collector(scores)
        cuda.launch(
            kernel(self.file, name), (-(-rows // 32), batch), 256, stream, (problem, source)
        )
        arguments = (problem, *map(c_void_p, outputs))
        cuda.launch(kernel(self.file, "nms_select"), (1, batch), 1024, stream, arguments)

    def _offsets(self, inputs: Sequence[Shape]) -> list[int]:
        """There is room for every score to be a candidate."""
        batch, classes, rows = int(inputs[0][0]), self._classes(inputs), int(inputs[0][-2])
        if classes * rows >= 1 << 32:
            raise ModelError(f"NMS cannot take {classes} classes of {rows} boxes.")
        keys = batch * classes * rows * KEY_BYTES
        return offsets(batch * TALLY_BYTES, keys, *selection_bytes(batch, self.slots))


@dataclass(frozen=True)
class Nms(_Suppression):
    """Takes scores as [batch, classes, rows]."""

    name = "BoxforgeNMS"

    own_boxes: int = 0
    """1 if boxes are [batch, classes, rows, 4], and 0 if they are [batch, rows, 4]."""

    def input_type(self, index: int) -> str:
        return ("float32", "float32", *THRESHOLD_INPUTS.values())[index]

    def _classes(self, inputs: Sequence[Shape]) -> int:
        return int(inputs[1][1])

    def _collector(self, scores: Sequence[Buffer]) -> tuple[str, object]:
        return "nms_collect", c_void_p(scores[0].address)


@dataclass(frozen=True)
class LogitNms(_Suppression):
    """Takes, in the place of scores, an FP16 map [batch, channels, height, width] for each level.

    A map's channels are the class logits of each anchor in turn, then the objectness logit of each
    anchor if there is one, and then any others. A score is the product of their sigmoids, in FP32.
    The rows of the boxes go by level, then by anchor, then by cell. Only a lowered graph holds this
    operator, and no model file does.
    """

    name = "BoxforgeNMSFromLogits"

    classes: int
    anchors: tuple[float, ...]
    """How many each cell has, for each level. A plugin's lists are of floats."""
    objectness: int

    def input_type(self, index: int) -> str:
        return ("float32", *["float16"] * len(self.anchors), *THRESHOLD_INPUTS.values())[index]

    def is_channels_last(self, index: int) -> bool:
        return 1 <= index <= len(self.anchors)

    def _classes(self, inputs: Sequence[Shape]) -> int:
        return self.classes

    def _collector(self, scores: Sequence[Buffer]) -> tuple[str, object]:
        head, first_row = _Head(count=len(scores), objectness=self.objectness), 0
        for index, (address, (_, channels, height, width), dtype) in enumerate(scores):
            cells, anchors = height * width, int(self.anchors[index])
            words = pitch(channels, dtype) // 8
            head.levels[index] = _Level(address, words, cells, anchors, first_row)
            first_row += anchors * cells
        return "nms_collect_logits", head
