"""Each kernel on this GPU against its CPU form."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import numpy as np

from boxforge.doctor.finding import Finding, attempt
from boxforge.doctor.forms import Array, run_function, run_kernel, run_preprocess
from boxforge.errors import CheckError
from boxforge.kernels import cuda
from boxforge.kernels.nms import LogitNms, Nms
from boxforge.kernels.operator import Operator
from boxforge.kernels.proposals import Proposals
from boxforge.kernels.roi import RoiAlign, RoiPool, Warp
from boxforge.recipe import Encoding, Interpolation, Recipe, Size
from boxforge.runtime.backends.host import threshold_feeds
from boxforge.runtime.check import probe
from boxforge.runtime.pictures import as_frame
from boxforge.runtime.preprocess import preprocess
from boxforge.runtime.surface import as_pixels
from boxforge.spec import THRESHOLD_INPUTS, Thresholds


def check_kernels(gpu: cuda.Device) -> Iterator[Finding]:
    random = np.random.default_rng(0)

    def noise(*shape: int) -> Array:
        return random.random(shape, np.float32)

    def boxes(*shape: int) -> Array:
        return np.sort(noise(*shape, 2, 2) * 200, axis=-2).reshape(*shape, 4)

    def logits(*shape: int) -> Array:
        """So few different ones that two scores are equal or far apart, however they round."""
        return random.integers(-6, 4, shape).astype(np.float16)

    thresholds = [threshold_feeds(Thresholds(0.1, 0.5))[name] for name in THRESHOLD_INPUTS]
    maps = [noise(2, 70, 50, 50), noise(2, 70, 25, 25)]
    cases: dict[str, tuple[Operator, list[Array]]] = {
        "NMS": (Nms(300), [boxes(2, 3000), noise(2, 9, 3000), *thresholds]),
        "NMS, a box for each class": (
            Nms(300, 1),
            [boxes(2, 9, 500), noise(2, 9, 500), *thresholds],
        ),
        "NMS from logits": (
            LogitNms(300, classes=9, anchors=(3, 2), objectness=1),
            [boxes(2, 1400), logits(2, 30, 20, 20), logits(2, 24, 10, 10), *thresholds],
        ),
        "proposals": (
            Proposals(1500, 300, 0.7, 4.0),
            [boxes(2, 10_000), noise(1) / 10, noise(2, 9000), noise(2, 1000)],
        ),
        "RoIPool": (RoiPool(7, 7, 0.25), [boxes(2, 20), maps[0]]),
        "RoIAlign": (RoiAlign(7, 7, (0.25, 0.125), (0.0, 3000.0), 2, 0), [boxes(2, 20), *maps]),
        "warp": (Warp(30, 30), [boxes(2, 5), noise(2, 3, 150, 200)]),
    }
    yield attempt("preprocessing", partial(_check_preprocessing, gpu))
    for name, (operator, arrays) in cases.items():
        yield attempt(name, partial(_check_operator, gpu, operator, arrays))


def _check_operator(gpu: cuda.Device, operator: Operator, arrays: list[Array]) -> str:
    expected = run_function(operator, *arrays)
    said = _within(run_kernel(gpu, operator, *arrays), expected, 1e-4)
    if operator.input_type(1) is None:
        halves = [arrays[0], *(array.astype(np.float16) for array in arrays[1:])]
        said += f"; in FP16, {_within(run_kernel(gpu, operator, *halves), expected, 2e-3)}"
    return said


def _check_preprocessing(gpu: cuda.Device) -> str:
    frame, canvas = probe(Size(360, 640)), Size(96, 128)
    frames: dict[Encoding, Array] = {"bgr": frame, "nv12": frame[..., 0], "yuyv": frame[..., :2]}
    found, expected = [], []
    for interpolation in get_args(Interpolation):
        recipe = Recipe(canvas, "letterbox", interpolation, std=(1, 1, 1))
        for encoding, array in frames.items():
            converted, image = as_frame(array, encoding), np.empty((3, *canvas), np.float32)
            preprocess(converted, recipe, recipe.place(Size(*converted.shape[:2]), canvas), image)
            found.append(run_preprocess(gpu, [as_pixels(array, encoding, True)], recipe, canvas)[0])
            expected.append(image)
    return _within(found, expected, 4)  # levels of 255: OpenCV 4 rounds its positions


def _within(found: list[Array], expected: list[Array], tolerance: float) -> str:
    pairs = zip(found, expected, strict=True)
    error = np.max([np.abs(ours.astype(np.float64) - theirs).max() for ours, theirs in pairs])
    if not error <= tolerance:
        raise CheckError(f"The kernel differs from its CPU form by {error:.3g}.")
    return f"within {error:.1g} of the CPU" if error else "exactly as on the CPU"
