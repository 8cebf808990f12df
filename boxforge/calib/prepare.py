"""Everything that a plan is chosen from: rounded weights, and ranges by each method."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from boxforge.calib.equalise import equalise
from boxforge.calib.observe import Array, Histogram, Moments, find_extremes, observe
from boxforge.calib.ranges import choose_ranges, sharing_a_scale
from boxforge.calib.rounding import round_weights
from boxforge.calib.sample import Sample
from boxforge.calib.savings import Savings
from boxforge.errors import ModelError
from boxforge.graph.int8.cpu import integer_region, rounds_its_output
from boxforge.graph.int8.layers import Layer, last_layers, weighted_layers
from boxforge.graph.int8.plan import Range, Weights
from boxforge.progress import track
from boxforge.spec import Pattern, RangeMethod, Spec

_ADDED_AT_ONCE = 8  # images
_DECODED = "its output is decoded, and would have to be rounded"
_NARROW = "it has too few channels for the INT8 tensor cores"


@dataclass(frozen=True)
class Material:
    layers: list[Layer]
    """Every weighted layer, in order."""
    work: dict[str, float]
    """Each one's multiplications for a picture."""
    weights: dict[str, Weights]
    """For those that may run in INT8."""
    ranges: dict[RangeMethod, dict[str, Range]]
    groups: dict[str, set[str]]
    """The tensors that must share each tensor's range."""
    barred: dict[Pattern, dict[str, str]]
    """The layers that stay in float whatever the budget, and why."""
    savings: Savings

    def share(self, names: Sequence[str]) -> float:
        return sum(self.work[name] for name in names) / sum(self.work.values())


def prepare(
    model: ir.Model, spec: Spec, samples: Sequence[Sample], methods: Sequence[RangeMethod]
) -> Material:
    """It equalises `model` in place, which leaves what it computes unchanged."""
    graph = model.graph
    layers = weighted_layers(graph)
    last = last_layers(graph, layers)
    # One scale cannot serve both boxes and scores, so nothing after the last layers is rounded.
    decoded = {layer.name: _DECODED for layer in last if rounds_its_output(layer)}
    narrow = {layer.name: _NARROW for layer in layers if _is_narrow(layer)}
    eligible = [layer for layer in layers if layer.name not in decoded]
    if not eligible:
        raise ModelError("The model has no layer that can run in INT8.")
    _, made, read = integer_region(graph, eligible)
    # With other layers left in float, a Relu may no longer be absorbed.
    rounded = {layer.output for layer in eligible if rounds_its_output(layer)}
    names = {str(value.name) for value in made | read | rounded}
    watched = names | {str(value.name) for layer in layers for value in (layer.input, layer.output)}

    extremes = find_extremes(model, watched, samples, spec, "Finding ranges")
    # Gains that were applied by an earlier calibration would compound.
    if spec.int8 is None and equalise(model, layers, extremes):
        extremes = find_extremes(model, watched, samples, spec, "Finding them, equalised")
    histograms = {name: Histogram(extremes[name]) for name in names}
    moments = {layer: Moments(layer) for layer in eligible}

    def summarise(arrays: dict[str, Array], number: int) -> tuple[list[Array], list[Array]]:
        return (
            [histogram.count(arrays[name]) for name, histogram in histograms.items()],
            [
                each.patches(arrays[str(layer.input.name)], number)
                for layer, each in moments.items()
            ],
        )

    summaries = observe(model, names, samples, spec, "Gathering statistics", summarise)
    while some := list(islice(summaries, _ADDED_AT_ONCE)):
        counts, patches = zip(*some, strict=True)
        for histogram, *new in zip(histograms.values(), *counts, strict=True):
            histogram.counts += np.sum(new, axis=0, dtype=np.float64)
        for gathered, *new in zip(moments.values(), *patches, strict=True):
            gathered.add(np.concatenate(new, axis=2))
    sizes = {name: seen.size for name, seen in extremes.items()}
    work = {layer.name: sizes[str(layer.output.name)] * layer.matrix.shape[1] for layer in layers}
    return Material(
        layers,
        work,
        {
            layer.name: round_weights(layer, moments.pop(layer))
            for layer in track(eligible, "Rounding weights")
        },
        {method: choose_ranges(graph, histograms, method) for method in methods},
        sharing_a_scale(graph, names),
        {"tensorrt": narrow | decoded, "cpu": decoded},
        Savings(layers, work, sizes),
    )


def _is_narrow(layer: Layer) -> bool:
    """TensorRT pads INT8 channels to 16 or 32, which would undo what INT8 saves."""
    return layer.is_conv and max(len(layer.weights), layer.weights.shape[1] * layer.groups) < 16
