"""Launches proposals.cu."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from dataclasses import dataclass
from itertools import accumulate

from boxforge.kernels import cuda
from boxforge.kernels.compiler import kernel
from boxforge.kernels.nms import KEY_BYTES, MAX_LEVELS, SELECTION, TALLY_BYTES, selection_bytes
from boxforge.kernels.operator import Buffer, Operator, Shape, offsets

__all__ = ["MAX_LEVELS", "Proposals"]

_THREADS, _SPAN, _BINS = 256, 4096, 4096
_SCRATCH = ("tallies", "bins", "counts", "keys", *SELECTION)


class _Problem(Structure):
    _fields_ = (
        ("logits", c_void_p * MAX_LEVELS),
        *((name, c_void_p) for name in ("boxes", "least_score", *_SCRATCH)),
        ("starts", c_int * (MAX_LEVELS + 1)),
        *((name, c_int) for name in ("levels", "considered", "slots")),
        *((name, c_float) for name in ("iou", "least_side")),
    )


@dataclass(frozen=True)
class Proposals(Operator):
    """Takes boxes [batch, anchors, 4], the least score [1], and each level's logits [batch, n].

    It gives the best boxes [batch, slots, 4]; their rows [batch, slots]; and a taint [batch, 1, 1],
    which is 0, or NaN if a logit was not finite. Unused slots hold an empty box and row -1.
    """

    name = "BoxforgeProposals"
    file = "proposals.cu"

    considered: int
    """Of each level's best anchors."""
    slots: int
    iou: float
    least_side: float

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return ["float32", "int32", "float32"]

    def output_shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch = inputs[0][0]
        return [(batch, self.slots, 4), (batch, self.slots), (batch, 1, 1)]

    def workspace_bytes(self, inputs: Sequence[Shape]) -> int:
        return self._offsets(inputs)[-1]

    def enqueue(
        self, inputs: Sequence[Buffer], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        boxes, least_score, *logits = inputs
        batch, levels, anchors = boxes.shape[0], len(logits), [each.shape[1] for each in logits]
        starts = self._offsets([buffer.shape for buffer in inputs])
        problem = _Problem(
            tuple(each.address for each in logits),
            boxes.address,
            least_score.address,
            *(workspace + start for start in starts[:-1]),
            (0, *accumulate(anchors)),
            *(levels, self.considered, self.slots, self.iou, self.least_side),
        )
        cuda.clear(workspace, starts[_SCRATCH.index("counts")] // 4, stream)
        spread = (-(-max(anchors) // _SPAN), batch * levels)
        for step, grid, threads, results in (
            ("count", spread, _THREADS, ()),
            ("collect", spread, _THREADS, ()),
            ("select", (levels, batch), 1024, ()),
            ("merge", (-(-levels * self.slots // _THREADS), batch), _THREADS, outputs),
        ):
            arguments = (problem, *map(c_void_p, results))
            cuda.launch(kernel(self.file, f"proposals_{step}"), grid, threads, stream, arguments)

    def _offsets(self, inputs: Sequence[Shape]) -> list[int]:
        """Of each part of `_SCRATCH`, and then of the end."""
        batch, anchors, _ = inputs[0]
        lists = batch * (len(inputs) - 2)
        sizes = [lists * TALLY_BYTES, lists * _BINS * 4, lists * 4, batch * anchors * KEY_BYTES]
        return offsets(*sizes, *selection_bytes(lists, self.slots))
