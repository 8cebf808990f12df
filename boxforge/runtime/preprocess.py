"""A recipe carried out on the CPU, and its inverse. The GPU form is kernels/preprocess.cu."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxforge.recipe import Interpolation, Placement, Recipe, Size
from boxforge.runtime.pictures import Frame


def preprocess(frame: Frame, recipe: Recipe, placement: Placement, out: NDArray[Any]) -> None:
    """Write the network's input for one frame to `out`: [3, height, width].

    If `out` is uint8, the pixels are not normalised.
    """
    if recipe.interpolation == "unrounded":
        planes = [_half_pixel(p.astype(np.float32), placement.resized) for p in cv2.split(frame)]
    else:
        planes = list(cv2.split(resize(frame, placement.resized, recipe.interpolation)))
    top, left = placement.top, placement.left
    bottom, right = top + placement.resized.height, left + placement.resized.width
    ordered = planes if recipe.channels == "bgr" else planes[::-1]
    for plane, canvas, fill, scale, shift, padding in zip(
        ordered, out, recipe.fill, *recipe.normalisation, strict=True
    ):
        inside = canvas[top:bottom, left:right]
        if out.dtype == np.uint8:
            inside[:], padding = plane, fill
        else:  # one pass, and twice as fast as NumPy's conversion and product
            cv2.addWeighted(plane, scale, plane, 0, -shift, inside, cv2.CV_32F)
        if placement.resized != placement.canvas:
            canvas[:top] = canvas[bottom:] = canvas[:, :left] = canvas[:, right:] = padding


def resize(frame: Frame, size: Size, interpolation: Interpolation) -> Frame:
    """Always to 8 bits, which for `unrounded` is within a level of what the network gets."""
    return frame if frame.shape[:2] == size else _RESIZERS[interpolation](frame, size)


def to_picture(boxes: NDArray[np.float32], placement: Placement) -> NDArray[np.float32]:
    """Boxes on the canvas, as new boxes in the picture's pixels, clipped to it."""
    (height, width), resized, top, left, _ = placement
    across, down = width / resized.width, height / resized.height
    offset, scale, limit = np.array(
        [(left, top) * 2, (across, down) * 2, (width, height) * 2], np.float32
    )
    moved: NDArray[np.float32] = np.minimum(np.maximum((boxes - offset) * scale, 0), limit)
    return moved


def _half_pixel(frame: NDArray[Any], size: Size) -> NDArray[Any]:
    return cv2.resize(frame, (size.width, size.height), interpolation=cv2.INTER_LINEAR)


def _aligned_corners(frame: Frame, size: Size) -> NDArray[Any]:
    down, across = (
        (old - 1) / max(new - 1, 1) for old, new in zip(frame.shape, size, strict=False)
    )
    return cv2.warpAffine(
        frame,
        np.array([[across, 0, 0], [0, down, 0]]),
        (size.width, size.height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _antialiased(frame: Frame, size: Size) -> NDArray[Any]:
    image = Image.fromarray(frame).resize((size.width, size.height), Image.Resampling.BILINEAR)
    return np.asarray(image)


_RESIZERS: dict[Interpolation, Callable[[Frame, Size], NDArray[Any]]] = {
    "half_pixel": _half_pixel,
    "aligned_corners": _aligned_corners,
    "antialiased": _antialiased,
    "unrounded": _half_pixel,
}
