"""A graph whose NMS takes logits, against the same graph with every score computed."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from boxforge.export import Imported, export_model
from boxforge.export.anchors import AnchorHead
from boxforge.export.ultralytics import Branches, DistanceHead
from boxforge.graph.edit import append
from boxforge.graph.fold import fold_constants
from boxforge.graph.lower import Target, lower
from boxforge.graph.operators import attach_functions
from boxforge.graph.origins import Origins
from boxforge.graph.tail import declare_outputs
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends.host import threshold_feeds
from boxforge.runtime.backends.onnxruntime import open_session
from boxforge.runtime.model_file import read_model
from boxforge.spec import Spec, Thresholds
from tests.graph.networks import Network


class Pyramid(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.stems = nn.ModuleList(nn.Conv2d(3, 8, side, side) for side in (8, 16))
        self.heads = nn.ModuleList(heads)

    def forward(self, images, valid_size):
        return [
            head(stem(images).relu()) for stem, head in zip(self.stems, self.heads, strict=True)
        ]


def anchored(**arithmetic):
    heads = [AnchorHead(torch.rand(n, 2) * 30, (s, s), **arithmetic) for n, s in ((3, 8), (2, 16))]
    return [nn.Conv2d(8, n * (5 + 3), 1) for n in (3, 2)], heads


def anchor_free():
    layers = [Branches(nn.Conv2d(8, 16, 1), nn.Conv2d(8, 3, 3, padding=1)) for _ in range(2)]
    return layers, [DistanceHead(stride, 4) for stride in (8, 16)]


FAMILIES = {
    "anchors": anchored,
    "anchor-free": anchor_free,
    "softmax": lambda: anchored(classify=lambda logits: logits.softmax(dim=1)),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    torch.manual_seed(0)
    layers, heads = FAMILIES[request.param]()
    spec = Spec("test", ("a", "b", "c"), Recipe(Size(32, 48), multiple=16))
    path = tmp_path_factory.mktemp("logits") / "model.onnx"
    return request.param, export_model(Imported(Pyramid(layers), heads, spec), path).path


def detections(lowered, images):
    declare_outputs(lowered.graph, "batch", None)
    attach_functions(lowered)
    feeds = {"images": images, **threshold_feeds(Thresholds(0.2, 1, 5000))}
    session = open_session(lowered, simulate=True, threads=1)
    counts, boxes, scores, classes, status = session.run(
        None, {each.name: feeds[each.name] for each in session.get_inputs()}
    )
    assert counts.min() > 20
    rows = np.concatenate([boxes, classes[..., None], scores[..., None]], axis=2)
    return [found[:count] for found, count in zip(rows, counts, strict=True)], status


@pytest.mark.parametrize(("batch", "canvas"), [(1, (32, 48)), (3, (48, 48)), (None, (64, 32))])
def test_the_detections_are_those_of_the_dense_scores(family, batch, canvas):
    name, path = family
    dense, lean = (
        lower(read_model(path)[0], Target(Size(*canvas), "fp16", batch, 5000, logit_nms=logits))
        for logits in (False, True)
    )
    onnx.checker.check_model(ir.to_proto(lean), full_check=True)
    assert lean.graph[-1].op_type == (
        "BoxforgeNMS" if name == "softmax" else "BoxforgeNMSFromLogits"
    )
    images = np.random.default_rng(0).normal(0, 2, (batch or 2, 3, *canvas)).astype(np.float32)
    (expected, _), (found, status) = detections(dense, images), detections(lean, images)
    assert not status[:, 0].any()
    # ONNX Runtime skips the rounding of the logits to FP16 in one graph, and not in the other.
    tolerance = np.array([0.2, 0.2, 0.2, 0.2, 0.1, 1e-3])
    for ours, theirs in zip(found, expected, strict=True):
        for some, others in ((ours, theirs), (theirs, ours)):
            clear = some[some[:, 5] > 0.201]
            assert (abs(clear[:, None] - others) < tolerance).all(axis=2).any(axis=1).all()


@pytest.mark.parametrize(
    ("move", "channels"),
    [
        (lambda op, x: op("Gather", x, [3, 0], axis=1), [3, 0]),
        (lambda op, x: op("Reshape", op("Slice", x, [1], [3], [1]), [2, -1]), [1, 2]),
        (lambda op, x: op("Transpose", x, perm=(0, 1, 3, 2)), None),
        (lambda op, x: op("Slice", x, [1], [4], [2]), None),
        (lambda op, x: op("Gather", x, [1, 0], axis=0), None),
        (lambda op, x: op("Slice", x, [-1], [-9], [0], [-1]), None),
        (lambda op, x: op("Transpose", op("Reshape", x, [2, 2, -1]), perm=(1, 0, 2)), None),
        (lambda op, x: op("Cast", op("Cast", x, to=6), to=1), None),
    ],
)
def test_only_whole_channels_of_the_same_image_are_recognised(move, channels):
    net = Network(0)
    net.input.shape = ir.Shape([2, 4, 4, 4])
    source = net.conv(net.input, 4, 4)
    moved = move(net.op, source)
    net.graph.outputs.append(append(net.graph, "Neg", moved))
    fold_constants(ir.Model(net.graph, ir_version=9))
    origins = Origins(net.graph, [source.producer()])
    planes = origins.planes(origins.copies[moved]) if moved in origins.copies else None
    assert (planes and planes.channels.tolist()) == channels
