"""Launches preprocess.cu."""

import struct
from ctypes import Structure, c_float, c_int, c_void_p
from typing import get_args

from boxforge.kernels import cuda
from boxforge.kernels.compiler import kernel
from boxforge.recipe import Encoding, Interpolation, Recipe, Size

PICTURE = struct.Struct("<Q3q7i4x")
"""A frame's address, strides and encoding; its size, its resized size, and its top and left."""
ENCODINGS = get_args(Encoding)
WORD_BYTES = 16
"""`upload` moves words of this size. The buffer starts with their number, as a uint32."""
PACKED_CHANNELS = 4
"""FP16 images are [batch, height, width, 4], and FP32 ones [batch, 3, height, width]."""

_UPLOAD_THREADS, _TILE = 256, 128
_UPLOAD_BLOCKS = 64  # 256 KiB in flight: enough to fill the bus


class _Recipe(Structure):
    _fields_ = (
        *((name, c_int) for name in ("height", "width", "interpolation", "rgb", "half")),
        *((name, c_float * 3) for name in ("scale", "shift", "padding")),
    )


def image_bytes(canvas: Size, half: bool) -> int:
    """What `enqueue` writes for each image."""
    return canvas.height * canvas.width * (PACKED_CHANNELS * 2 if half else 3 * 4)


def enqueue_upload(pinned: int, device: int, stream: int) -> None:
    arguments = (c_void_p(pinned), c_void_p(device))
    cuda.launch(
        kernel("preprocess.cu", "upload"), (_UPLOAD_BLOCKS, 1), _UPLOAD_THREADS, stream, arguments
    )


def enqueue(
    recipe: Recipe,
    canvas: Size,
    half: bool,
    batch: int,
    pictures: int,
    images: int,
    stream: int,
) -> None:
    """`pictures` and `images` are device addresses."""
    interpolation = get_args(Interpolation).index(recipe.interpolation)
    settings = _Recipe(
        *canvas, interpolation, recipe.channels == "rgb", half, *recipe.normalisation
    )
    arguments = (c_void_p(pictures), settings, c_void_p(images))
    grid = (canvas.height * -(-canvas.width // _TILE), batch)
    cuda.launch(kernel("preprocess.cu", "preprocess"), grid, _TILE, stream, arguments)
