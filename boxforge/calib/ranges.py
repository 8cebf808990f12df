"""From histograms to the range of each tensor."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx_ir as ir

from boxforge.calib.observe import Array, Histogram
from boxforge.graph.edit import operands
from boxforge.graph.int8.layers import MOVES, find_silus, moved_values
from boxforge.graph.int8.plan import Range
from boxforge.spec import RangeMethod

_SILU_FLOOR = -6.0  # below it, SiLU is within 0.015 of zero


def _min_max(magnitudes: Array, counts: Array) -> float:
    return np.inf


def _percentile(magnitudes: Array, counts: Array) -> float:
    return float(magnitudes[np.searchsorted(counts.cumsum(), 0.99999 * counts.sum())])


def _mse(magnitudes: Array, counts: Array) -> float:
    """Rounding's error grows with the limit, and clipping's falls."""
    limits = magnitudes[-1] * np.linspace(0.05, 1, 96)
    clipping = np.maximum(magnitudes - limits[:, None], 0) ** 2 @ counts
    return float(limits[np.argmin(clipping + (limits / 127) ** 2 / 12 * counts.sum())])


def _entropy(magnitudes: Array, counts: Array) -> float:
    """The limit at which 128 levels keep the distribution's shape best, by KL divergence."""
    bins = np.histogram(magnitudes, 1024, (0, magnitudes[-1]), weights=counts)[0]
    bins[0] = bins[1]  # the spike of zeros after a ReLU is kept exactly whatever the limit

    def divergence(kept: int) -> float:
        inside, level = bins[:kept], np.arange(kept) * 128 // kept
        clipped = np.append(inside[:-1], bins[kept - 1 :].sum())
        used = clipped > 0
        coarse = (np.bincount(level, inside) / np.maximum(np.bincount(level, used), 1))[level]
        p, q = (np.maximum(side[used], 1e-9) for side in (clipped, coarse))
        return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))

    return float(min(range(128, 1025, 16), key=divergence) / 1024 * magnitudes[-1])


METHODS: dict[RangeMethod, Callable[[Array, Array], float]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _mse,
}
"""Each gives the largest magnitude worth keeping, from sorted magnitudes and their counts."""


def choose_ranges(
    graph: ir.Graph, histograms: Mapping[str, Histogram], method: RangeMethod
) -> dict[str, Range]:
    ranges = {}
    for name, histogram in histograms.items():
        magnitudes = np.abs(histogram.centres)
        order = magnitudes.argsort()
        limit = METHODS[method](magnitudes[order], histogram.counts[order])
        if name == graph.inputs[0].name:  # white and black are not outliers
            limit = np.inf
        ranges[name] = Range(max(histogram.low, -limit), min(histogram.high, limit))
    for name, group in sharing_a_scale(graph, ranges).items():
        ranges[name] = Range(min(ranges[n].low for n in group), max(ranges[n].high for n in group))
    _fit_to_activations(graph, ranges, histograms)
    return ranges


def sharing_a_scale(graph: ir.Graph, names: Collection[str]) -> dict[str, set[str]]:
    """For each tensor, itself and those that a Concat, a pool or the like ties to it."""
    groups = {name: {name} for name in names}
    for node in graph:
        if node.op_type in MOVES:
            tied = (str(value.name) for value in (*moved_values(node), *node.outputs))
            group = set[str]().union(*(groups.get(name, ()) for name in tied))
            groups.update(dict.fromkeys(group, group))
    return groups


def _fit_to_activations(
    graph: ir.Graph, ranges: dict[str, Range], histograms: Mapping[str, Histogram]
) -> None:
    """An activation all but discards negative values, so few levels should be spent on them."""
    for product in find_silus(graph):
        if (name := str(operands(product)[0].name)) in ranges:
            ranges[name] = Range(max(ranges[name].low, _SILU_FLOOR), ranges[name].high)
    for node in graph:
        name = str(operands(node)[0].name) if node.op_type == "LeakyRelu" else ""
        if name in ranges and len(operands(node)[0].uses()) == 1:
            values, high = histograms[name].centres, ranges[name].high
            slope = node.attributes.get_float("alpha", 0.01)
            weights = histograms[name].counts * np.where(values < 0, slope**2, 1)
            lows = histograms[name].low * np.linspace(0.02, 1, 50)
            clipping = np.maximum(lows[:, None] - values, 0) ** 2 @ weights
            best = np.argmin(clipping + ((high - lows) / 255) ** 2 / 12 * weights.sum())
            ranges[name] = Range(float(lows[best]), high)
