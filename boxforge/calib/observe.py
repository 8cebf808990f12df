"""Run the FP32 model over the samples, and keep statistics whose size does not depend on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from boxforge.calib.parallel import in_parallel, shared_session
from boxforge.calib.sample import Sample
from boxforge.errors import InferenceError
from boxforge.graph.edit import tidy
from boxforge.graph.int8.layers import Layer
from boxforge.progress import track
from boxforge.spec import THRESHOLD_INPUTS, Spec

Array = NDArray[Any]
Summary = TypeVar("Summary")

BINS = 2048
MAX_COVARIANCE = 2304  # inputs; a wider layer averages its rounding errors away by itself
_POSITIONS = 256  # from each picture


def observe(
    model: ir.Model,
    names: Iterable[str],
    samples: Sequence[Sample],
    spec: Spec,
    doing: str,
    summarise: Callable[[dict[str, Array], int], Summary],
) -> Iterator[Summary]:
    """For one sample after another, the summary of the named tensors and the sample's number."""
    tapped = model.clone()
    values = ir.convenience.create_value_mapping(tapped.graph)
    names = sorted(set(names))
    taps = [ir.node("Identity", [values[name]], outputs=[ir.val(f"{name}/tap")]) for name in names]
    tapped.graph.extend(taps)
    tapped.graph.outputs[:] = [tap.outputs[0] for tap in taps]
    tidy(tapped)
    tapped.graph.inputs[:] = [
        each for each in tapped.graph.inputs if each.name not in THRESHOLD_INPUTS
    ]
    session = shared_session(tapped)

    def run(number: int, sample: Sample) -> Summary:
        arrays = session.run(None, sample.feeds(spec))
        return summarise(dict(zip(names, arrays, strict=True)), number)

    return in_parallel(run, enumerate(track(samples, doing)))


@dataclass
class Extremes:
    """For each channel of a map, or for the whole of any other tensor."""

    low: Array
    high: Array
    size: float
    """Its mean number of values."""


def find_extremes(
    model: ir.Model, names: Iterable[str], samples: Sequence[Sample], spec: Spec, doing: str
) -> dict[str, Extremes]:
    def summarise(arrays: dict[str, Array], _: int) -> dict[str, Extremes]:
        return {name: _extremes(name, array) for name, array in arrays.items()}

    found: dict[str, Extremes] = {}
    for count, summary in enumerate(observe(model, names, samples, spec, doing, summarise), 1):
        for name, new in summary.items():
            seen = found.setdefault(name, new)
            seen.low, seen.high = np.minimum(seen.low, new.low), np.maximum(seen.high, new.high)
            seen.size += (new.size - seen.size) / count
    return found


def _extremes(name: str, array: Array) -> Extremes:
    rows = array.reshape(*(array.shape[:2] if array.ndim == 4 else (1, 1)), -1)
    low, high = rows.min(axis=(0, 2)), rows.max(axis=(0, 2))
    if not np.isfinite(high - low).all():
        raise InferenceError(f"The FP32 model gave NaN or infinity in {name}.")
    return Extremes(low, high, array.size)


class Histogram:
    def __init__(self, extremes: Extremes) -> None:
        self.low, self.high = (
            min(float(extremes.low.min()), 0),
            max(float(extremes.high.max()), 1e-6),
        )
        self.counts = np.zeros(BINS)

    def count(self, array: Array) -> Array:
        """What `array` adds to `counts`."""
        bounds = [self.low, self.high + (self.high - self.low) * 1e-6]  # the upper one is excluded
        return cv2.calcHist([array.reshape(1, -1)], [0], None, [BINS], bounds).ravel()

    @property
    def centres(self) -> Array:
        return self.low + (np.arange(BINS) + 0.5) * (self.high - self.low) / BINS


class Moments:
    """The mean and the covariance of what a layer's weights multiply, from random positions."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        groups, width = layer.groups, layer.matrix.shape[1]
        self._count, self._sum = 0, np.zeros((groups, width))
        self._products = (
            np.zeros((groups, width, width), np.float32) if width <= MAX_COVARIANCE else None
        )

    def add(self, patches: Array) -> None:
        """Add those of several images at once, since BLAS's threads spin after each product."""
        self._count += patches.shape[2]
        self._sum += patches.sum(axis=2)
        if self._products is not None:
            self._products += patches @ patches.swapaxes(1, 2)

    @property
    def mean(self) -> Array:
        return self._sum / self._count

    def covariance(self, centred: bool) -> Array | None:
        if self._products is None:
            return None
        return np.asarray(
            self._products / self._count - centred * self.mean[:, :, None] * self.mean[:, None]
        )

    def patches(self, array: Array, seed: int) -> Array:
        """[groups, inputs, positions], for `add`."""
        layer, random = self._layer, np.random.default_rng(seed)

        def some(count: int) -> Array:
            return random.choice(count, min(count, _POSITIONS), replace=False)

        if not layer.is_conv:
            rows = array.reshape(-1, array.shape[-1])
            return np.ascontiguousarray(rows[some(len(rows))].T[None])
        maps, channels, height, width = array.shape  # after RoI pooling, a map for each region
        spacing = layer.node.attributes.get_ints("dilations", (1, 1))
        chosen = np.sort(some(maps * height * width))  # in order, for the cache's sake
        which, *centres = np.unravel_index(chosen, (maps, height, width))
        rows, columns = (
            centre + (np.arange(side)[:, None] - side // 2) * step
            for centre, side, step in zip(centres, layer.weights.shape[2:], spacing, strict=True)
        )
        rows, columns = rows[:, None], columns[None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = ((which * height + rows) * width + columns) * inside
        by_channel = array.swapaxes(0, 1).reshape(channels, -1)
        patches = by_channel.take(places.ravel(), axis=1) * inside.ravel()
        return np.asarray(patches.reshape(layer.groups, -1, len(centres[0])))
