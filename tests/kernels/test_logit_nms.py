"""Both forms of NMS from logits, against torch's sigmoid and torchvision's NMS."""

import numpy as np
import pytest
import torch

from boxforge.doctor.forms import run_kernel
from boxforge.kernels.nms import LogitNms
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.host import threshold_feeds
from boxforge.spec import THRESHOLD_INPUTS, Thresholds
from tests.kernels.test_nms import disjoint, expected, scene


def run(form, operator, boxes, maps, thresholds):
    feeds = map(threshold_feeds(thresholds).get, THRESHOLD_INPUTS)
    return Outputs(*form(operator, boxes, *maps, *feeds))


def scores_of(operator, maps):
    """[batch, classes, rows]"""
    blocks, classes = [], operator.classes
    for anchors, logits in zip(map(int, operator.anchors), maps, strict=True):
        active = torch.from_numpy(logits).flatten(2).double().sigmoid().float()
        for anchor in range(anchors):
            objectness = active[:, anchors * classes + anchor, None] if operator.objectness else 1
            blocks.append(active[:, anchor * classes : (anchor + 1) * classes] * objectness)
    return torch.cat(blocks, dim=2).numpy()


@pytest.mark.parametrize("seed", range(24))
def test_it_keeps_what_torchvision_keeps_of_the_scores(form, seed):
    random = np.random.default_rng(seed)
    batch, classes = int(random.choice([1, 3])), int(random.choice([1, 3, 8, 21, 80]))
    anchors, objectness = random.integers(1, 4, random.integers(1, 4)).tolist(), seed % 2
    channels = [count * (classes + objectness) + random.integers(0, 13) for count in anchors]
    # Small whole logits make scores that are equal or far apart, so rounding cannot reorder them.
    maps = [
        np.float16(random.integers(-5, 4, (batch, count, *random.integers(1, 9, 2))))
        for count in channels
    ]
    thresholds = Thresholds(
        score=random.choice([0, 0.001, 0.3, 0.85]),
        iou=random.choice([0.3, 0.7, 1]),
        agnostic=random.random() < 0.3,
        best_class_only=random.random() < 0.3,
    )
    operator = LogitNms(300, classes, tuple(map(float, anchors)), objectness)
    scores = scores_of(operator, maps)
    boxes, _ = scene(random, batch, 1, scores.shape[2])
    outputs = run(form, operator, boxes, maps, thresholds)
    for image, count in enumerate(outputs.counts):
        by_class = np.broadcast_to(boxes[image], (*scores[image].shape, 4))
        kept, candidates = expected(by_class, scores[image], thresholds)
        assert outputs.class_ids[image, :count].tolist() == [each[1] for each in kept]
        assert outputs.boxes[image, :count].tolist() == [boxes[image, k[2]].tolist() for k in kept]
        np.testing.assert_allclose(outputs.scores[image, :count], [k[0] for k in kept], atol=3e-7)
        assert outputs.status[image].tolist() == [0, candidates]


@pytest.mark.parametrize("objectness", [-20, -3, 0, 30])
@pytest.mark.parametrize("score", [0, 1e-12, 1e-4, 0.04, 0.9])
def test_the_kernel_skips_no_fp16_logit_that_passes(gpu, score, objectness):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    logits = np.where(abs(every) < 60, every, 0).reshape(1, 256, 16, 16)
    maps = [np.concatenate([logits, np.full((1, 1, 16, 16), objectness, np.float16)], axis=1)]
    operator, thresholds = LogitNms(1, 256, (1.0,), 1), Thresholds(score, max_detections=1)
    outputs = run(lambda *given: run_kernel(gpu, *given), operator, disjoint(256), maps, thresholds)
    assert outputs.status[0, 1] == (scores_of(operator, maps) > np.float32(score)).sum()


def test_nan_is_reported_in_any_logit_of_a_score_and_in_a_candidates_box(form):
    logits, boxes = np.full((6, 24, 2, 2), -9, np.float16), disjoint(8).repeat(6, axis=0)
    logits[0, 13, 1, 1] = np.nan  # a class, where nothing is an object
    logits[1, 19, 0, 1] = np.nan  # an objectness
    logits[2, 20:] = np.nan  # channels that are not its own
    logits[3, [0, 18], 0, 0], boxes[3:5, 0, 0] = 9, np.nan
    logits[5, [0, 18], 0, 0] = np.inf  # a score of 1
    outputs = run(form, LogitNms(300, 9, (2.0,), 1), boxes, [logits], Thresholds())
    assert outputs.status[:, 0].tolist() == [1, 1, 0, 1, 0, 0]
    assert outputs.scores[5, :2].tolist() == [1, 0]
