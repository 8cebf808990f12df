import numpy as np
import pytest

from boxforge import Detections, draw


def detections(boxes, size, name="cat"):
    scores, ids = np.full(len(boxes), 0.9, np.float32), np.zeros(len(boxes), np.int32)
    return Detections(np.float32(boxes), scores, ids, (name,), size[1], size[0])


def test_a_box_is_outlined_and_labelled_on_a_copy():
    frame = np.zeros((300, 400, 3), np.uint8)
    marked = draw(frame, detections([(100, 100, 300, 250)], (300, 400))).any(axis=2)
    assert not frame.any()
    assert marked[100:250, [100, 300]].all()
    assert marked[90, 100:140].all()
    assert not marked[110:240, 110:290].any()


@pytest.mark.parametrize("size", [(1, 1), (8, 500), (500, 8), (200, 200)])
def test_labels_stay_inside_any_picture(size):
    height, width = size
    boxes = [(0, 0, width, height), (width - 1, height - 1, width, height)] * 3
    drawn = draw(
        np.zeros((*size, 3), np.uint8), detections(boxes, size, "a long\nname, ünïcode 猫")
    )
    assert drawn.shape == (*size, 3)
    assert drawn[0, 0].any()
