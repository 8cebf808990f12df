"""What a CPU runs against the file as it is."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from boxforge import Detector
from boxforge.export import Imported, export_model
from boxforge.export.anchors import AnchorHead
from boxforge.export.ultralytics import Branches, DistanceHead
from boxforge.graph.channels import widen_narrow_channels
from boxforge.graph.edit import tidy
from boxforge.graph.int8.channels_last import is_plain_resize, restate_resize
from boxforge.graph.sparse import gather_before_convolving
from boxforge.graph.winograd import use_winograd
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends import cpu_cache
from boxforge.runtime.backends.base import Placed
from boxforge.runtime.backends.choice import open_backend
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend, open_session
from boxforge.runtime.check import probe
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Options
from boxforge.spec import Spec, Thresholds


class Network(nn.Module):
    """Narrow channels; a box branch with two 3x3 layers; and a head with anchors."""

    def __init__(self):
        super().__init__()
        depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), depthwise, nn.Conv2d(4, 20, 1))
        wide = nn.Conv2d(20, 9, 3, padding=1), nn.SiLU(), nn.Conv2d(9, 7, (3, 5), padding=(1, 2))
        boxes = nn.Sequential(*wide, nn.LeakyReLU(0.2), nn.Conv2d(7, 4, 1))
        self.heads = nn.ModuleList([Branches(boxes, nn.Conv2d(20, 3, 1)), nn.Conv2d(20, 16, 1)])

    def forward(self, images, valid_size):
        features = self.stem(images) * 8
        return [head(features) for head in self.heads]


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    heads = [DistanceHead(8, 1), AnchorHead(torch.tensor([[9.0, 9], [20, 12]]), (8, 8))]
    spec = Spec("test", "abc", Recipe(Size(96, 96), multiple=8))
    return export_model(Imported(Network(), heads, spec), folder / "heads.onnx").path


def test_only_the_stem_and_the_class_branch_stay_dense(model):
    graph = (rewritten := read_model(model)[0]).graph
    gather_before_convolving(rewritten)
    widen_narrow_channels(rewritten, 16)
    shapes = [node.inputs[1].const_value.shape[:2] for node in graph if node.op_type == "Conv"]
    assert shapes == [(16, 3), (16, 1), (20, 16), (3, 20)]


@pytest.mark.parametrize("size", [(96, 96), (5, 96), (96, 50)])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_every_candidate_is_the_same_at_any_threshold(model, size, batch, name):
    plain = OnnxRuntimeBackend(model)
    fast = open_backend(model, name, Options("fp32", batch=batch), "cpu")
    frames = [np.roll(probe(Size(96, 96))[: size[0], : size[1]], 9 * n, 1) for n in range(batch)]
    pictures = [Placed(frame, plain.spec.recipe.place(Size(*size))) for frame in frames]
    plain.stage(pictures, Thresholds(0, 1, 2000))
    scores = np.unique(plain.infer().scores)[::-1]
    for score in (0, *((scores[n] + scores[n + 1]) / 2 for n in (0, 6, len(scores) // 4)), 1):
        for side in (plain, fast):
            side.stage(pictures, Thresholds(float(score), 1, 2000))
        expected, found = plain.infer(), fast.infer()
        assert found.counts.tolist() == expected.counts.tolist()
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
        np.testing.assert_allclose(np.sort(found.boxes, 1), np.sort(expected.boxes, 1), atol=1e-2)


def test_the_second_start_imports_no_onnx_and_a_changed_model_is_not_stale(model, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model.read_bytes())
    before = Detector(path, device="cpu")(probe(Size(96, 96))).scores
    program = (
        f"import sys, boxforge; boxforge.Detector({str(path)!r}); print('onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
    changed = read_model(path)[0]
    weights = next(node for node in changed.graph if node.op_type == "Conv").inputs[1]
    weights.const_value = ir.tensor(-weights.const_value.numpy(), name=weights.name)
    ir.save(changed, path)
    assert Detector(path, device="cpu")(probe(Size(96, 96))).scores[0] != before[0]


def test_a_cache_that_is_damaged_full_or_unwritable_changes_nothing(model, tmp_path, monkeypatch):
    def best():
        return Detector(model, device="cpu")(probe(Size(96, 96))).scores[0]

    expected = best()
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    (tmp_path / "cpu").mkdir()
    monkeypatch.setattr(cpu_cache, "_KEPT_BYTES", 250_000)
    for age in range(2):
        (tmp_path / f"cpu/{age}.graph").write_bytes(bytes(125_000))
        os.utime(tmp_path / f"cpu/{age}.graph", (age, age))
    assert best() == expected
    assert not (tmp_path / "cpu/0.graph").exists()
    for cached in (tmp_path / "cpu").iterdir():
        cached.write_bytes(cached.read_bytes()[:-100])
    assert best() == expected
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path / "cpu/1.graph"))  # a file, not a folder
    assert best() == expected


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 8), (3, 13, 7), (1, 25, 34)])
def test_winograd_gives_torchs_convolution_on_a_map_of_any_size(shape):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(256, 260, 3, padding=1), torch.randn(shape[0], 3, *shape[1:])
    text = """<ir_version: 9, opset_import: ["": 19]>
        g (float[batch, 3, height, width] images, int32[batch, 2] valid_size)
        => (float[?, ?, ?, ?] y) {
            [first] x = Conv (images, spread)
            [wide] z = Conv <pads = [1, 1, 1, 1]> (x, weights, bias)
            y = Neg (z)
        }"""
    proto, spread = onnx.parser.parse_model(text), torch.randn(256, 3, 1, 1)
    for name, tensor in {"spread": spread, "weights": layer.weight, "bias": layer.bias}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(tensor.detach().numpy(), name))
    use_winograd(model := ir.from_proto(proto), Size(32, 32))
    assert [node.name for node in model.graph if node.op_type == "Conv"] == ["first"]
    feeds = {"images": images.numpy(), "valid_size": np.ones((shape[0], 2), np.int32)}
    expected = -layer(torch.conv2d(images, spread)).detach().numpy()
    (found,) = open_session(model).run(None, feeds)
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("how", ["scales", ", sizes"])
def test_upsampling_bytes_by_gathers_gives_what_torch_gives(how):
    model = ir.from_proto(onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (uint8[2, 5, 3, 4] x) => (float[?, ?, ?, ?] z) <float step = {{1}}, uint8 zero = {{0}},
            float[4] scales = {{1, 1, 2, 3}}, int64[4] sizes = {{2, 5, 6, 12}}> {{
            real = DequantizeLinear (x, step, zero)
            y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
                (real, , {how})
            z = Neg (y)
        }}"""))  # fmt: skip
    assert is_plain_resize(model.graph[1])
    restate_resize(model.graph, model.graph[1])
    model.graph.sort()
    tidy(model)
    assert "Resize" not in [node.op_type for node in model.graph]
    pixels = torch.arange(120, dtype=torch.uint8).reshape(2, 5, 3, 4)
    expected = -nn.functional.interpolate(pixels.float(), scale_factor=(2, 3))
    np.testing.assert_array_equal(open_session(model).run(None, {"x": pixels.numpy()})[0], expected)
