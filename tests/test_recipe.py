import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.image_transforms import get_size_with_aspect_ratio

from boxforge.errors import OptionError
from boxforge.recipe import Recipe, Size
from boxforge.runtime.preprocess import to_picture

seeded = settings(derandomize=True, database=None, deadline=None)
pictures = st.builds(Size, st.integers(1, 9000), st.integers(1, 9000))
canvases = st.builds(lambda h, w: Size(32 * h, 32 * w), st.integers(1, 40), st.integers(1, 40))
rules = st.sampled_from(["stretch", "letterbox", "darknet_letterbox", "shortest_edge"])


@seeded
@given(pictures, canvases, st.none() | canvases, rules)
def test_a_picture_lies_on_its_canvas_and_maps_back_to_itself(picture, size, canvas, rule):
    placed = Recipe(size, rule, multiple=32).place(picture, canvas)
    bottom, right = placed.top + placed.resized.height, placed.left + placed.resized.width
    assert 0 <= placed.top < bottom <= placed.canvas.height
    assert 0 <= placed.left < right <= placed.canvas.width
    assert placed.canvas == (canvas or placed.canvas)
    assert placed.canvas.height % 32 == placed.canvas.width % 32 == 0
    middle = (placed.left + right) / 2, (placed.top + bottom) / 2
    boxes = to_picture(
        np.float32([[placed.left, placed.top, *middle], [*middle, right, bottom]]), placed
    )
    half = picture.width / 2, picture.height / 2
    np.testing.assert_allclose(boxes, [[0, 0, *half], [*half, *picture[::-1]]], rtol=1e-6)


@seeded
@given(st.builds(Size, st.integers(20, 5000), st.integers(20, 5000)))
def test_detr_sizes_are_those_of_transformers(picture):
    placed = Recipe(Size(800, 1333), "shortest_edge", multiple=1).place(picture)
    assert placed.resized == placed.canvas == get_size_with_aspect_ratio(picture, 800, 1333)


def test_a_free_canvas_is_padded_only_to_the_stride():
    placed = Recipe(Size(640, 640), multiple=32).place(Size(720, 1280))
    assert placed[1:] == ((360, 640), 12, 0, (384, 640))


def test_darknet_truncates_and_always_fills_its_canvas():
    placed = Recipe(Size(416, 416), "darknet_letterbox", multiple=32).place(Size(512, 773))
    assert placed[1:] == ((275, 416), 70, 0, (416, 416))


@pytest.mark.parametrize("size", ["384x640", " 384 X 640", "384\u00d7640", (384, 640), [384, 640]])
def test_the_height_comes_first(size):
    assert Size.parse(size) == Size(height=384, width=640)


@pytest.mark.parametrize("size", ["", "0", "-5", "x640", "1x2x3", "6.4", "99999", (1.5, 2), True])
def test_a_size_that_makes_no_sense_is_refused(size):
    with pytest.raises(OptionError, match="N or HxW"):
        Size.parse(size)


def test_a_size_that_the_network_cannot_take_is_refused_with_one_that_it_can():
    with pytest.raises(OptionError, match="Try 384x640"):
        Recipe(Size(640, 640), multiple=32).canvas("360x640")
    with pytest.raises(OptionError, match="only 448x448"):
        Recipe(Size(448, 448)).canvas(416)
