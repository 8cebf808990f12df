"""The quick tracer is used where its graph holds for every size, and only there."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from boxforge import Detector
from boxforge.errors import ModelError
from boxforge.export import Imported, export_model
from boxforge.export.ultralytics import DistanceHead
from boxforge.recipe import Recipe, Size
from boxforge.runtime.check import probe
from boxforge.spec import Spec


class Network(nn.Module):
    def __init__(self, scale):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.scale = nn.Conv2d(3, 12, 8, 8), scale

    def forward(self, images, valid_size):
        first, second = self.conv(images).chunk(2, dim=1)
        return [(first + second).abs() * self.scale(images.shape[3])]


def export(scale, path, kind=Network):
    spec = Spec("test", "ab", Recipe(Size(96, 96), multiple=8))
    return export_model(Imported(kind(scale), [DistanceHead(8, 1)], spec), path).path


def assert_scores_are_the_modules(scale, model, size):
    frame = probe(Size(*size))
    images = torch.from_numpy(frame).flip(2).permute(2, 0, 1)[None] / 255
    expected = Network(scale)(images, None)[0][0, 4:].sigmoid().flatten().sort()[0].flip(0)
    found = Detector(model, backend="onnxruntime", size=size)(frame, score=0, iou=1)
    np.testing.assert_allclose(found.scores[:20], expected[:20].detach(), atol=1e-5)


@pytest.mark.parametrize("size", [(64, 200), (160, 40)])
def test_arithmetic_on_sizes_needs_no_symbolic_shapes(tmp_path, monkeypatch, size):
    monkeypatch.setattr(torch.export, "export", None)
    model = export(scale := lambda width: width / 100, tmp_path / "m.onnx")
    assert_scores_are_the_modules(scale, model, size)
    assert [node.op_type for node in onnx.load(model).graph.node][:2] == ["Conv", "Split"]


@pytest.mark.parametrize("read", [int, lambda width: torch.tensor([width])[0]])
def test_a_size_that_python_reads_is_not_frozen_into_the_graph(tmp_path, read):
    """The images of the check are under 168 px wide, so the check alone would not tell."""

    def scale(width):
        if torch.compiler.is_exporting():
            return torch.sym_max(width, 168) / 168
        return torch.as_tensor(read(width)).clamp(min=168) / 168

    assert_scores_are_the_modules(scale, export(scale, tmp_path / "m.onnx"), (64, 400))


def test_a_loop_over_the_batch_is_refused(tmp_path):
    class OneByOne(Network):
        def forward(self, images, valid_size):
            parts = [self.conv(images[at : at + 1])[:, :6].abs() for at in range(images.shape[0])]
            return [torch.cat(parts)]

    with pytest.raises(ModelError, match="could not export"):
        export(None, tmp_path / "m.onnx", OneByOne)


def test_a_tracer_that_gives_up_prints_nothing(tmp_path, capfd):
    class Windows(Network):
        def forward(self, images, valid_size):
            return [self.conv(images)[:, :6].abs().unfold(3, 1, 1)[..., 0]]

    export(None, tmp_path / "m.onnx", Windows)
    assert capfd.readouterr().out == ""
