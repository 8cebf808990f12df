"""Both forms of NMS, the CUDA kernel and the ONNX function, against torchvision."""

import functools

import numpy as np
import pytest
import torch
import torchvision

from boxforge.doctor import forms
from boxforge.kernels.nms import WINDOW, Nms
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.host import threshold_feeds
from boxforge.spec import THRESHOLD_INPUTS, Thresholds


def run_on(form, boxes, scores, thresholds, slots=None):
    operator = Nms(slots or thresholds.max_detections, own_boxes=int(boxes.ndim == 4))
    return Outputs(
        *form(operator, boxes, scores, *map(threshold_feeds(thresholds).get, THRESHOLD_INPUTS))
    )


def run_kernel(gpu, *arguments, **options):
    return run_on(functools.partial(forms.run_kernel, gpu), *arguments, **options)


@pytest.fixture
def run(form):
    return functools.partial(run_on, form)


def expected(boxes, scores, thresholds):
    """(score, class, row) of each box kept in one picture, and the number of candidates."""
    passing = np.argwhere(scores > np.float32(thresholds.score))
    if thresholds.agnostic or thresholds.best_class_only:
        passing = passing[passing[:, 0] == scores.argmax(axis=0)[passing[:, 1]]]
    groups = [passing[passing[:, 0] == class_id] for class_id in range(len(scores))]
    kept = []
    for group in [passing[passing[:, 1].argsort()]] if thresholds.agnostic else groups:
        classes, rows = group.T
        chosen = torchvision.ops.nms(
            torch.from_numpy(boxes[classes, rows]),
            torch.from_numpy(scores[classes, rows]),
            float(np.float32(thresholds.iou)),
        )
        kept += [(scores[classes[i], rows[i]], classes[i], rows[i]) for i in chosen.tolist()]
    kept.sort(key=lambda found: -found[0])
    return kept[: thresholds.max_detections], len(passing)


def assert_matches_torchvision(outputs, boxes, scores, thresholds):
    for picture, count in enumerate(outputs.counts):
        by_class = np.broadcast_to(boxes[picture], (*scores[picture].shape, 4))
        kept, candidates = expected(by_class, scores[picture], thresholds)
        assert count == len(kept)
        padding = outputs.scores.shape[1] - count
        assert outputs.scores[picture].tolist() == [k[0] for k in kept] + [0] * padding
        assert outputs.class_ids[picture].tolist() == [k[1] for k in kept] + [-1] * padding
        assert (
            outputs.boxes[picture].tolist()
            == [by_class[k[1:]].tolist() for k in kept] + [[0] * 4] * padding
        )
        assert outputs.status[picture].tolist() == [0, candidates]


def scene(random, batch, classes, rows, objects=12, levels=None):
    """Boxes that cluster around objects. With `levels`, scores and overlaps tie often."""
    centres = random.uniform(0, 640, (batch, objects, 2))[:, random.integers(0, objects, rows)]
    centres += random.normal(0, 12, centres.shape)
    halves = random.uniform(-10, 60, centres.shape)
    boxes = np.concatenate([centres - halves, centres + halves], axis=2)
    scores = random.random((batch, classes, rows)) ** 3
    if levels:
        boxes, scores = (boxes / 16).round() * 16, (scores * levels).round() / levels
    return boxes.astype(np.float32), scores.astype(np.float32)


def disjoint(rows):
    corner = np.stack(divmod(np.arange(rows), 128), axis=1) * 10
    return np.float32([np.hstack([corner, corner + 8])])


@pytest.mark.parametrize("seed", range(60))
def test_it_keeps_what_torchvision_keeps(run, seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice(sides)) for sides in ([1, 3], [1, 2, 9, 80], [1, 31, 33, 250, 1100])]
    boxes, scores = scene(random, *shape, levels=random.choice([0, 0, 4, 50]))
    if seed % 3 == 0:  # each class has boxes of its own
        boxes = boxes[:, None] + np.tile(
            np.float32(random.integers(-2, 3, (*scores.shape, 2)) * 8), 2
        )
    thresholds = Thresholds(
        score=random.choice([0, 0.001, 0.25, 0.9]),
        iou=random.choice([0, 0.25, 0.45, 0.5, 0.7, 1]),
        max_detections=int(random.choice([1, 7, 300, 2000])),
        agnostic=random.random() < 0.3,
        best_class_only=random.random() < 0.3,
    )
    assert_matches_torchvision(run(boxes, scores, thresholds), boxes, scores, thresholds)


@pytest.mark.parametrize("candidates", [1023, 1024, 1025, 3840, 3841, 6000, 12000, 30000])
def test_no_number_of_candidates_is_cut(run, candidates):
    boxes, scores = scene(np.random.default_rng(candidates), 1, 1, candidates, objects=3)
    thresholds = Thresholds(score=0, iou=0.3, max_detections=candidates)
    outputs = run(boxes, scores, thresholds)
    assert outputs.scores[0, outputs.counts[0] - 1] < 0.01  # the weakest were reached
    assert_matches_torchvision(outputs, boxes, scores, thresholds)


def test_the_best_of_5000_disjoint_boxes_is_found_when_it_comes_last(run):
    boxes, scores = disjoint(5000), np.linspace(0.3, 0.9, 5000, dtype=np.float32)[None, None]
    outputs = run(boxes, scores, Thresholds())
    assert outputs.boxes[0].tolist() == boxes[0, :-301:-1].tolist()
    assert outputs.status.tolist() == [[0, 5000]]


def test_more_slots_than_candidates_are_padded(run):
    scores = np.full((1, 1, 252), 0.5, np.float32)
    thresholds = Thresholds(max_detections=1000)
    outputs = run(disjoint(252), scores, thresholds)
    assert outputs.counts.tolist() == [252]
    assert_matches_torchvision(outputs, disjoint(252), scores, thresholds)


def test_equal_scores_go_by_class_then_by_row(run):
    outputs = run(
        disjoint(2000), np.full((1, 3, 2000), 0.5, np.float32), Thresholds(max_detections=2500)
    )
    assert outputs.class_ids[0].tolist() == [0] * 2000 + [1] * 500
    assert outputs.boxes[0, :2000].tolist() == disjoint(2000)[0].tolist()


def test_a_long_chain_of_overlaps_keeps_every_other_box(run):
    left = np.arange(100, dtype=np.float32) * 3
    boxes = np.stack([left, left * 0, left + 10, left * 0 + 10], axis=1)[None]
    outputs = run(boxes, np.linspace(0.9, 0.3, 100, dtype=np.float32)[None, None], Thresholds())
    assert outputs.boxes[0, : outputs.counts[0], 0].tolist() == left[::2].tolist()


def test_both_thresholds_are_strict(run):
    boxes = np.float32([[[0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]]])  # IoU of exactly 0.5
    outputs = run(boxes, np.float32([[[0.9, 0.8, 0.25]]]), Thresholds(score=0.25, iou=0.5))
    assert outputs.counts.tolist() == [2]


def test_areas_beyond_fp16_suppress_in_the_last_picture_of_a_batch(run):
    boxes = np.float32([[[0, 0, 400, 400], [10, 10, 410, 410]]] * 8)
    scores = np.zeros((8, 80, 2), np.float32)
    scores[7, 79] = 0.8123, 0.7
    outputs = run(boxes, scores, Thresholds())
    assert outputs.counts.tolist() == [0] * 7 + [1]
    assert (outputs.scores[7, 0], outputs.class_ids[7, 0]) == (np.float32(0.8123), 79)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_reported_for_their_picture(run, poison):
    boxes, scores = disjoint(40).repeat(4, axis=0), np.full((4, 9, 40), 0.1, np.float32)
    scores[0, 8, 39] = poison
    boxes[1, 5, 2], scores[1, 3, 5] = poison, 0.9
    boxes[2, 5, 2] = poison  # of no candidate: exp overflows harmlessly in empty cells
    assert run(boxes, scores, Thresholds()).status[:, 0].tolist() == [1, 1, 0, 0]


def test_a_classs_own_box_is_reported_only_if_it_is_a_candidate(run):
    boxes = np.tile(disjoint(40), (2, 9, 1, 1))
    scores = np.full((2, 9, 40), 0.1, np.float32)
    scores[:, 0, 5], scores[0, 8, 5], boxes[:, 8, 5, 2] = 0.9, 0.8, np.nan
    assert run(boxes, scores, Thresholds()).status[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(("asked", "given"), [(10, 10), (5000, 64)])
def test_the_kernel_never_writes_past_its_slots(gpu, asked, given):
    scores = np.full((1, 1, 100), 0.5, np.float32)
    outputs = run_kernel(gpu, disjoint(100), scores, Thresholds(max_detections=asked), slots=64)
    assert outputs.class_ids[0].tolist() == [0] * given + [-1] * (64 - given)


@pytest.mark.parametrize("seed", range(6))
def test_the_kernel_does_not_depend_on_the_order_of_its_threads(emulator, gpu, seed):
    emulator.backwards = True
    boxes, scores = scene(np.random.default_rng(seed), 2, 5, 900, levels=seed % 2 * 8)
    thresholds = Thresholds(0.01, 0.3, 1500, agnostic=seed == 2, best_class_only=seed == 3)
    assert_matches_torchvision(
        run_kernel(gpu, boxes, scores, thresholds), boxes, scores, thresholds
    )


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("spread", ["even", "equal", "two values", "one outlier"])
def test_candidates_beyond_one_window_come_in_order(emulator, gpu, spread, backwards):
    """Equal and nearly equal scores share a bin, which is then divided, down to single rows."""
    emulator.backwards, count = backwards, 2 * WINDOW + 5000
    random = np.random.default_rng(0)
    scores = {
        "even": random.uniform(0.3, 1, count),
        "equal": np.full(count, 0.5),
        "two values": random.choice([0.5, 0.75], count, p=[0.7, 0.3]),
        "one outlier": np.append(0.5 + random.integers(0, 40, count - 1) * 2.0**-24, 1e30),
    }[spread].astype(np.float32)[None, None]
    boxes = disjoint(60)[:, random.integers(0, 20, count)]
    boxes[0, random.choice(count, 40, replace=False)] = disjoint(60)[0, 20:]  # survivors throughout
    outputs = run_kernel(gpu, boxes, scores, Thresholds())
    assert outputs.counts.tolist() == [60]
    assert_matches_torchvision(outputs, boxes, scores, Thresholds())
