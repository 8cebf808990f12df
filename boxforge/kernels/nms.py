"""Launches nms.cu."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple

from boxforge.errors import ModelError
from boxforge.kernels import cuda
from boxforge.kernels.compiler import kernel

_TALLY_BYTES, _KEY_BYTES = 16, 8


class Problem(NamedTuple):
    """The shape of the scores, and the room for each picture's detections."""

    batch: int
    classes: int
    rows: int
    slots: int

    def workspace_bytes(self) -> int:
        """Room for every score to be a candidate."""
        if self.classes * self.rows >= 1 << 32:
            raise ModelError(f"NMS cannot take {self.classes} classes of {self.rows} boxes.")
        return self.batch * (_TALLY_BYTES + _KEY_BYTES * self.classes * self.rows)


def load() -> tuple[Any, Any]:
    return kernel("nms.cu", "nms_collect"), kernel("nms.cu", "nms_select")


def enqueue(
    problem: Problem, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
) -> None:
    """`inputs` and `outputs` are device addresses, in the order of the ONNX operator's."""
    collect, select = load()
    boxes, scores, score, iou, max_detections, agnostic, best_class_only = map(c_void_p, inputs)
    batch, classes, rows, slots = problem
    shape = (c_int(classes), c_int(rows))
    scratch = (c_void_p(workspace), c_void_p(workspace + batch * _TALLY_BYTES))

    cuda.clear(workspace, batch * _TALLY_BYTES // 4, stream)
    filters = (score, agnostic, best_class_only)
    cuda.launch(
        collect, (-(-rows // 32), batch), 256, stream, (boxes, scores, *filters, *shape, *scratch)
    )
    rules = (score, iou, max_detections, agnostic)
    arguments = (boxes, *rules, *shape, c_int(slots), *scratch, *map(c_void_p, outputs))
    cuda.launch(select, (1, batch), 1024, stream, arguments)
