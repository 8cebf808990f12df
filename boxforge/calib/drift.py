"""How far a quantised model's candidates move from the FP32 model's: agreement, without labels.

It compares the very same rows before NMS. Unlike AP, it is therefore smooth enough to tell two
layers apart on a few pictures, and the drifts of separate layers add up.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from boxforge.calib.observe import Array
from boxforge.calib.parallel import in_parallel, shared_session
from boxforge.calib.sample import Sample
from boxforge.errors import PictureError
from boxforge.graph.cut import cut_before
from boxforge.graph.edit import add_constant, operands, tidy
from boxforge.graph.int8.cpu import quantize_for_cpu
from boxforge.graph.int8.plan import Plan
from boxforge.graph.int8.tensorrt import quantize_for_tensorrt
from boxforge.graph.operators import SHORTLIST
from boxforge.graph.tail import nms_node
from boxforge.kernels.proposals import Proposals
from boxforge.overlap import iou
from boxforge.progress import track
from boxforge.runtime.backends.onnxruntime import open_session
from boxforge.spec import THRESHOLD_INPUTS, Pattern, Spec

_FLOOR, _MOST_CANDIDATES = 0.01, 1000


class _Reference(NamedTuple):
    choices: dict[str, Array]
    places: tuple[Array, Array]
    """The class and the row of each candidate."""
    scores: Array
    boxes: Array


class Drift:
    def __init__(self, model: ir.Model, spec: Spec, samples: Sequence[Sample]) -> None:
        self.spec = spec
        self._model = model.clone()
        graph = self._model.graph
        nms = nms_node(graph)
        # What the FP32 model chooses by its scores: cells, and the anchors that it proposes.
        proposers = [node for node in graph if node.op_type == Proposals.name]
        choices = [node.outputs[0] for node in graph if node.op_type == SHORTLIST]
        choices += [node.outputs[1] for node in proposers]
        given = [value for value in graph.inputs if value.name not in THRESHOLD_INPUTS]
        graph.outputs[:] = operands(nms)[:2] + choices
        graph.inputs[:] = graph.inputs[: len(given) + 1]
        tidy(self._model)
        session = open_session(self._model)
        self._references = {}
        for sample in track(samples, "Running the FP32 model"):
            feeds = {**sample.feeds(spec), "score": np.array([_FLOOR], np.float32)}
            (boxes,), (scores,), *chosen = session.run(None, feeds)
            passing = np.flatnonzero(scores > _FLOOR)
            best = passing[np.argsort(-scores.flat[passing])[:_MOST_CANDIDATES]]
            places = np.divmod(best, scores.shape[1])
            by_name = {f"choice {index}": array for index, array in enumerate(chosen)}
            self._references[sample] = _Reference(by_name, places, *_at(places, scores, boxes))

        # From here on those choices are inputs, so that the rows of every model are the same.
        graph.outputs[:] = graph.outputs[:2]
        fixed = [ir.val(name, ir.DataType.from_numpy(a.dtype)) for name, a in by_name.items()]
        graph.inputs[len(given) :] = fixed
        ir.convenience.replace_all_uses_with(choices, fixed)
        for node in proposers:
            _propose_fixed_anchors(graph, node, fixed[-1])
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

    def overall(
        self, plans: Sequence[Plan], pattern: Pattern, samples: Sequence[Sample]
    ) -> list[float]:
        """The model's drift under each plan."""
        total = self.evidence(samples).sum()
        return [float(drifts.sum() / total) for drifts in self._each(plans, pattern, samples)]

    def measure(self, plan: Plan, pattern: Pattern, samples: Sequence[Sample]) -> Array:
        """Each sample's drift. Their sum, over that of their evidence, is the model's."""
        return self._each([plan], pattern, samples).ravel()

    def _each(self, plans: Sequence[Plan], pattern: Pattern, samples: Sequence[Sample]) -> Array:
        """[plans, samples]. What comes before all of their INT8 layers is computed once."""
        model = self._model
        inputs: Callable[[Sample], dict[str, Array]] = self._inputs
        if len(plans) > 1:
            before, model = cut_before(model, {name for plan in plans for name in plan.layers})
            shared = dict(
                zip(samples, _shared_values(before, model, map(inputs, samples)), strict=True)
            )
            inputs = shared.__getitem__

        def drift(session: Any, sample: Sample) -> float:
            reference = self._references[sample]
            (boxes,), (scores,) = session.run(None, inputs(sample))
            return _between(reference, *_at(reference.places, scores, boxes))

        sessions = (_quantized(model, plan, pattern) for plan in plans)
        runs = ((session, sample) for session in sessions for sample in samples)
        return np.reshape(list(in_parallel(drift, runs, ahead=len(samples))), (len(plans), -1))

    def _inputs(self, sample: Sample) -> dict[str, Array]:
        return {**sample.feeds(self.spec), **self._references[sample].choices}


def _quantized(model: ir.Model, plan: Plan, pattern: Pattern) -> Any:
    model = model.clone()
    if pattern == "cpu":
        quantize_for_cpu(model, plan)
    else:
        quantize_for_tensorrt(model, plan, half=False)
    return shared_session(model, simulate=pattern == "tensorrt")


def _shared_values(
    before: ir.Model, after: ir.Model, inputs: Iterable[dict[str, Array]]
) -> list[dict[str, Array]]:
    """For each sample, the inputs of `after`, whose types and shapes are also declared."""
    made = [str(value.name) for value in before.graph.outputs]
    session = shared_session(before) if made else None

    def run(feeds: dict[str, Array]) -> dict[str, Array]:
        values = (
            feeds | dict(zip(made, session.run(made, feeds), strict=True)) if session else feeds
        )
        return {str(value.name): values[str(value.name)] for value in after.graph.inputs}

    found = list(in_parallel(run, zip(inputs)))
    for value in after.graph.inputs:
        arrays = [values[str(value.name)] for values in found]
        sides = zip(*(array.shape for array in arrays), strict=True)
        value.shape = ir.Shape(side[0] if len(set(side)) == 1 else None for side in sides)
        value.dtype = ir.DataType.from_numpy(arrays[0].dtype)
    return found


def _propose_fixed_anchors(graph: ir.Graph, node: ir.Node, rows: ir.Value) -> None:
    """The boxes stay the model's own, so errors in the proposal network still reach the end."""
    gather = ir.node("Gather", [node.inputs[0], rows], {"axis": 1})  # [1, 1, rows, 4]
    squeeze = ir.node("Squeeze", [gather.outputs[0], add_constant(graph, "first", np.array([0]))])
    graph.insert_before(node, [gather, squeeze])
    proposals, _, taint = node.outputs
    proposals.replace_all_uses_with(squeeze.outputs[0])
    taint.replace_all_uses_with(add_constant(graph, "untainted", np.zeros((1, 1, 1), np.float32)))


def _at(places: tuple[Array, Array], scores: Array, boxes: Array) -> tuple[Array, Array]:
    return scores[places], np.broadcast_to(boxes, (*scores.shape, 4))[places]


def _between(reference: _Reference, scores: Array, boxes: Array) -> float:
    before, after = reference.scores.clip(0, 1), np.nan_to_num(scores).clip(0, 1)
    # Squared Hellinger distance: a change counts for more where the model was sure either way.
    moved = (before**0.5 - after**0.5) ** 2 + ((1 - before) ** 0.5 - (1 - after) ** 0.5) ** 2
    shifted = (1 - np.nan_to_num(iou(reference.boxes, boxes))) ** 2
    return float(moved.sum() + before @ shifted)
