"""Other people's implementations, which share no code with ours.

Each gives `Found`: boxes in the picture's pixels, scores and class ids, in any order.
"""

from typing import NamedTuple

import numpy as np


class Found(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray


def assert_same(ours, theirs, least=5, pixels=0.1, score=1e-3):
    """Ours are clipped to the picture, and dropped if that leaves nothing."""
    boxes = theirs.boxes.clip(0, [ours.width, ours.height] * 2)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    assert len(ours) == inside.sum() >= least, (len(ours), inside.sum())
    twins = (
        (np.abs(ours.boxes[:, None] - boxes[inside]).max(axis=2) <= pixels)
        & (np.abs(ours.scores[:, None] - theirs.scores[inside]) <= score)
        & (ours.class_ids[:, None] == theirs.class_ids[inside])
    )
    assert twins.any(axis=0).all()
    assert twins.any(axis=1).all()


def corners(centred):
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])
