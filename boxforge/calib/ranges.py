"""From histograms to the range of each tensor."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from boxforge.calib.observe import Array, Histogram
from boxforge.graph.edit import operands
from boxforge.graph.int8.layers import MOVES, moved_values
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
    _share_across_moves(graph, ranges)
    _fit_to_activations(graph, ranges)
    return ranges


def _share_across_moves(graph: ir.Graph, ranges: dict[str, Range]) -> None:
    groups: dict[str, set[str]] = {}
    for node in graph:
        if node.op_type in MOVES:
            names = {str(value.name) for value in (*moved_values(node), *node.outputs)}
            group = set().union(*(groups.get(name, {name}) for name in names & ranges.keys()))
            groups.update(dict.fromkeys(group, group))
    for name, group in groups.items():
        ranges[name] = Range(min(ranges[n].low for n in group), max(ranges[n].high for n in group))


def _fit_to_activations(graph: ir.Graph, ranges: dict[str, Range]) -> None:
    """What goes into an activation need cover only what comes out of it."""
    for node in graph:
        if node.op_type not in ("LeakyRelu", "Sigmoid", "Mul") or node.outputs[0].name not in ranges:
            continue
        source, result = operands(node)[0], str(node.outputs[0].name)
        if source.name not in ranges:
            continue
        (low, high), after = ranges[str(source.name)], ranges[result]
        users = sorted(user.op_type for user in source.consumers())
        if node.op_type == "Sigmoid":
            ranges[result] = Range(0, 1)
        elif node.op_type == "Mul" and users == ["Mul", "Sigmoid"]:
            if set(source.consumers()) == {node, operands(node)[1].producer()}:
                ranges[str(source.name)] = Range(max(low, _SILU_FLOOR), min(high, after.high + 0.3))
        elif users == ["LeakyRelu"] and (slope := node.attributes.get_float("alpha", 0.01)) > 0:
            ranges[str(source.name)] = Range(max(low, after.low / slope), min(high, after.high))
