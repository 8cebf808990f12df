"""Both forms of preprocessing, the CUDA kernel and the CPU's, against the libraries they follow."""

import functools

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from boxforge.doctor.forms import run_preprocess, scratch
from boxforge.recipe import Recipe, Size
from boxforge.runtime.preprocess import preprocess
from boxforge.runtime.surface import surface


def on_host(frames, recipe, canvas):
    images = np.full((len(frames), 3, *canvas), np.nan, np.float32)
    for frame, image in zip(frames, images, strict=True):
        preprocess(frame, recipe, recipe.place(Size(*frame.shape[:2]), canvas), image)
    return images


@pytest.fixture(params=[pytest.param("kernel", marks=pytest.mark.device), "cpu"])
def run(request):
    if request.param == "cpu":
        return on_host
    return functools.partial(run_preprocess, request.getfixturevalue("gpu"))


def by_torch(frame, size, align_corners):
    planes = torch.from_numpy(frame.copy()).permute(2, 0, 1)[None].double()
    resized = torch.nn.functional.interpolate(
        planes, size, mode="bilinear", align_corners=align_corners
    )
    return resized[0].permute(1, 2, 0).numpy()


ORACLES = {
    "half_pixel": lambda frame, size: cv2.resize(frame, size[::-1]),
    "aligned_corners": functools.partial(by_torch, align_corners=True),
    "unrounded": functools.partial(by_torch, align_corners=False),
    "antialiased": lambda frame, size: np.asarray(Image.fromarray(frame).resize(size[::-1], 2)),
}


def noise(random, height, width):
    return random.integers(0, 256, (height, width, 3), np.uint8)


def checkerboard(height, width):
    return np.uint8(np.indices((height, width, 3))[:2].sum(axis=0) % 2 * 255)


def levels(images):
    """Back to [batch, height, width, BGR] in 0..255."""
    return images[:, ::-1].transpose(0, 2, 3, 1) * 255


@pytest.mark.parametrize("interpolation", ORACLES)
@pytest.mark.parametrize("seed", range(8))
def test_any_frame_is_resized_within_one_level(run, interpolation, seed):
    random = np.random.default_rng(seed)
    canvas = Size(*random.integers(2, 90, 2).tolist())
    sizes = [*random.integers(1, 300, (4, 2)), (1, 1), (1, 57), canvas, np.multiply(canvas, 2)]
    frames = [noise(random, *size) for size in sizes]
    images = run(frames, Recipe(canvas, "stretch", interpolation), canvas)
    for frame, image in zip(frames, levels(images), strict=True):
        np.testing.assert_allclose(image, ORACLES[interpolation](frame, canvas), atol=1.001)


@pytest.mark.parametrize("interpolation", ORACLES)
@pytest.mark.parametrize("size", [(720, 1280), (333, 500)])
def test_a_one_pixel_checkerboard_is_resized_within_one_level(run, interpolation, size):
    frame, canvas = checkerboard(*size), Size(384, 640)
    (image,) = levels(run([frame], Recipe(canvas, "stretch", interpolation), canvas))
    np.testing.assert_allclose(image, ORACLES[interpolation](frame, canvas), atol=1.001)


def test_unrounded_keeps_the_fractions_of_a_level(run):
    frame, canvas = noise(np.random.default_rng(0), 333, 500), Size(203, 716)
    (image,) = levels(run([frame], Recipe(canvas, "stretch", "unrounded"), canvas))
    np.testing.assert_allclose(image, ORACLES["unrounded"](frame, canvas), atol=0.03)


def test_the_kernel_rounds_as_opencv_does(gpu):
    frame, canvas = noise(np.random.default_rng(0), 1080, 1920), Size(203, 416)
    (image,) = levels(run_preprocess(gpu, [frame], Recipe(canvas, "stretch"), canvas))
    assert (image.round() != cv2.resize(frame, (416, 203))).mean() < 1e-3


@pytest.mark.parametrize(
    ("size", "canvas", "inner", "border"),
    [
        ((720, 1280), (384, 640), (360, 640), (12, 12, 0, 0)),
        ((333, 500), (640, 640), (426, 640), (107, 107, 0, 0)),
        ((500, 333), (384, 640), (384, 256), (0, 0, 192, 192)),
        ((97, 64), (64, 64), (64, 42), (0, 0, 11, 11)),
        ((61, 64), (64, 64), (61, 64), (1, 2, 0, 0)),
    ],
)
def test_a_letterbox_pads_where_yolov5_does(run, size, canvas, inner, border):
    frame, canvas = noise(np.random.default_rng(0), *size), Size(*canvas)
    resized = cv2.resize(frame, inner[::-1])
    expected = cv2.copyMakeBorder(resized, *border, cv2.BORDER_CONSTANT, value=(114,) * 3)
    np.testing.assert_allclose(
        levels(run([frame], Recipe(canvas), canvas))[0], expected, atol=1.001
    )


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_each_channel_has_its_own_mean_std_and_fill(run, channels):
    canvas = Size(2, 1)
    recipe = Recipe(canvas, channels=channels, mean=(1, 2, 3), std=(2, 4, 8), fill=(9, 10, 11))
    (image,) = run([np.uint8([[[35, 22, 11]]])], recipe, canvas)
    first, last = (11, 35) if channels == "rgb" else (35, 11)
    assert image[:, :, 0].tolist() == [[(first - 1) / 2, 4], [5, 2], [(last - 3) / 8, 1]]


def test_fp16_is_fp32_rounded_with_its_channels_last_and_a_fourth_of_zeros(gpu):
    frames, canvas = [noise(np.random.default_rng(0), 50, 31)], Size(32, 64)
    full, half = (
        run_preprocess(gpu, frames, Recipe(canvas), canvas, half) for half in (False, True)
    )
    np.testing.assert_array_equal(half[..., :3], full.transpose(0, 2, 3, 1).astype(np.float16))
    assert half[..., 3:].tobytes() == bytes(32 * 64 * 2)


@pytest.mark.parametrize("seed", range(24))
def test_pixels_read_through_shared_memory_are_those_read_in_place(gpu, seed):
    """The kernel stages a crop at any alignment, but not one whose pixels lie five bytes apart."""
    random = np.random.default_rng(seed)
    encoding, depth = [("bgr", 3), ("nv12", 1), ("yuyv", 2)][seed % 3]
    height, width = random.integers(1, 40) * 2, random.choice([2, 90, 334, 1300, 5000])
    shape = (height * 3 // 2 if encoding == "nv12" else height, int(width), depth)
    pixels = random.integers(0, 256, shape, np.uint8)
    canvas = Size(int(random.integers(2, 30)), int(random.choice([7, 128, 300])))
    recipe = Recipe(canvas, random.choice(["letterbox", "stretch"]), list(ORACLES)[seed % 4])
    with scratch(gpu) as device:
        frames = []
        for step in (depth, 5):
            start, gap = map(int, random.integers(0, 16, 2))
            strides = (shape[1] * step + gap, step, 1)
            memory = random.integers(0, 256, start + shape[0] * strides[0], np.uint8)
            np.ndarray(shape, np.uint8, memory, start, strides)[...] = pixels
            frames.append(surface(device.put(memory) + start, shape, strides, encoding, None))
        staged, in_place = run_preprocess(gpu, frames, recipe, canvas)
    np.testing.assert_array_equal(staged, in_place)
