"""How far a quantised model's candidates move from the FP32 model's: agreement, without labels.

It compares the very same rows before NMS. Unlike AP, it is therefore smooth enough to tell two
layers apart on a few pictures, and the drifts of separate layers add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from boxforge.calib.observe import Array
from boxforge.calib.sample import Sample
from boxforge.errors import PictureError
from boxforge.graph.edit import tidy
from boxforge.graph.int8.cpu import quantize_for_cpu
from boxforge.graph.int8.plan import Plan
from boxforge.graph.int8.tensorrt import quantize_for_tensorrt
from boxforge.graph.operators import SHORTLIST
from boxforge.graph.tail import nms_node
from boxforge.overlap import iou
from boxforge.progress import track
from boxforge.runtime.backends.onnxruntime import open_session
from boxforge.spec import Pattern, Spec

_FLOOR, _MOST_CANDIDATES = 0.01, 1000


class _Reference(NamedTuple):
    cells: dict[str, Array]
    classes: Array
    rows: Array
    scores: Array
    boxes: Array


class Drift:
    def __init__(self, model: ir.Model, spec: Spec, samples: Sequence[Sample]) -> None:
        self._recipe = spec.recipe
        self._model = model.clone()
        graph = self._model.graph
        nms = nms_node(graph)
        shortlists = [node for node in graph if node.op_type == SHORTLIST]
        cells = [node.outputs[0] for node in shortlists]
        graph.outputs[:] = [value for value in nms.inputs[:2] if value is not None] + cells
        graph.inputs[:] = graph.inputs[:3]
        tidy(self._model)
        session = open_session(self._model)
        self._references = {}
        for sample in track(samples, "Running the FP32 model"):
            feeds = {**sample.feeds(spec.recipe), "score": np.array([_FLOOR], np.float32)}
            (boxes,), (scores,), *chosen = session.run(None, feeds)
            passing = np.flatnonzero(scores > _FLOOR)
            best = passing[np.argsort(-scores.flat[passing])[:_MOST_CANDIDATES]]
            classes, rows = np.divmod(best, scores.shape[1])
            by_name = {f"cells {index}": array for index, array in enumerate(chosen)}
            self._references[sample] = _Reference(
                by_name, classes, rows, scores.flat[best], boxes[rows]
            )

        # From here on, the cells are those that the FP32 model chose.
        graph.outputs[:] = graph.outputs[:2]
        graph.inputs[2:] = [
            ir.val(f"cells {i}", ir.DataType.INT64, [None]) for i in range(len(cells))
        ]
        ir.convenience.replace_all_uses_with(cells, graph.inputs[2:])
        tidy(self._model)

    def evidence(self, samples: Sequence[Sample]) -> Array:
        """How much the FP32 model finds in each sample: the sum of its candidates' scores."""
        return np.array([self._references[sample].scores.clip(0, 1).sum() for sample in samples])

    def require_evidence(self, *parts: Sequence[Sample]) -> None:
        if min(self.evidence(part).sum() for part in parts) < 1:
            raise PictureError(
                "The model finds next to nothing in these pictures, so they cannot show what INT8 "
                "would lose. Give pictures of the objects that it detects."
            )

    def overall(self, plan: Plan, pattern: Pattern, samples: Sequence[Sample]) -> float:
        return float(self.measure(plan, pattern, samples).sum() / self.evidence(samples).sum())

    def measure(self, plan: Plan, pattern: Pattern, samples: Sequence[Sample]) -> Array:
        """Each sample's drift. Their sum, over that of their evidence, is the model's."""
        model = self._model.clone()
        if pattern == "cpu":
            quantize_for_cpu(model, plan)
        else:
            quantize_for_tensorrt(model, plan, half=False)
        session = open_session(model, simulate=pattern == "tensorrt")
        drifts = []
        for sample in samples:
            reference = self._references[sample]
            (boxes,), (scores,) = session.run(
                None, {**sample.feeds(self._recipe), **reference.cells}
            )
            drifts.append(
                _between(
                    reference, scores[reference.classes, reference.rows], boxes[reference.rows]
                )
            )
        return np.array(drifts)


def _between(reference: _Reference, scores: Array, boxes: Array) -> float:
    before, after = reference.scores.clip(0, 1), np.nan_to_num(scores).clip(0, 1)
    # Squared Hellinger distance: a change counts for more where the model was sure either way.
    moved = (before**0.5 - after**0.5) ** 2 + ((1 - before) ** 0.5 - (1 - after) ** 0.5) ** 2
    shifted = (1 - np.nan_to_num(iou(reference.boxes, boxes))) ** 2
    return float(moved.sum() + before @ shifted)
