"""The openvino backend: when it is chosen, what stays FP32, INT8, and that it reports nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from boxforge import Detector
from boxforge.calib import calibrate
from boxforge.errors import ModelError, OptionError, UnavailableError
from boxforge.measure import compare, evaluate
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends import openvino_library, openvino_stage
from boxforge.runtime.check import probe
from boxforge.spec import Spec, Thresholds
from tests.models import write_model, write_probes
from tests.outside import data_file
from tests.test_released import FOLDER

FLAGS = Path("/proc/cpuinfo").read_text().split()
HAS_BF16 = "avx512_bf16" in FLAGS and "ONEDNN_MAX_CPU_ISA" not in os.environ
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="this CPU has no BF16 instructions")


def write_two_layers(path, offset=0.0):
    """Finds a box in each cell of 8 px. The first layer adds `offset`, and the second removes it.

    The second layer gives the box's edges in pixels, with a fraction that BF16 cannot hold.
    """
    mix = np.zeros((5, 3, 1, 1))
    mix[4] = 1 / 3
    constants = {
        "pool": np.eye(3)[:, :, None, None] * np.full((8, 8), 1 / 64),
        "up": np.full(3, offset),
        "mix": mix,
        "down": np.array([1000.25, 1000.75, 1100.25, 1100.75, -offset]),
        "flat": np.array([0, 5, -1]),
        "parts": np.array([4, 1]),
        "same_corners": np.eye(4),
        "cells": np.arange(96.0)[:, None] * 200,
    }
    body = """
        wide = Conv <strides = [8, 8]> (images, pool, up)
        active = Relu (wide)
        raw = Conv (active, mix, down)
        listed = Reshape (raw, flat)
        edges, rated = Split <axis = 1> (listed, parts)
        rows = Transpose <perm = [0, 2, 1]> (edges)
        moved = Add (rows, cells)
        found = MatMul (moved, same_corners)
    """
    return write_model(
        path, body, constants, Spec("stub", ["a"], Recipe(Size(64, 96)), Thresholds())
    )


def python(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


def test_auto_takes_openvino_and_bf16_where_the_cpu_has_it(tmp_path):
    detector = Detector(write_two_layers(tmp_path / "m.onnx"), device="cpu")
    assert (detector.backend, detector.precision) == ("openvino", "bf16" if HAS_BF16 else "fp32")


def test_kernels_that_are_held_to_avx2_run_in_fp32(spots):
    program = f"import boxforge; print(boxforge.Detector({str(spots)!r}, device='cpu'))"
    assert python(program, ONEDNN_MAX_CPU_ISA="AVX2") == "openvino (fp32, CPU)\n"


@needs_bf16
def test_bf16_rounds_the_layers_but_no_coordinate(tmp_path):
    model, found = write_two_layers(tmp_path / "m.onnx"), {}
    for precision in ("bf16", "fp32"):
        detector = Detector(model, backend="openvino", precision=precision)
        detector(np.full((64, 96, 3), 201, np.uint8))
        found[precision] = detector._backend.infer()
    assert found["bf16"].boxes[0, 1].tolist() == [1200.25, 1200.75, 1300.25, 1300.75]
    assert found["fp32"].scores[0, 0] == pytest.approx(201 / 255, abs=1e-6)
    assert 1e-4 < abs(found["bf16"].scores[0, 0] - 201 / 255) < 1e-2


def test_fp16_leaves_a_product_of_boxes_and_a_matrix_in_fp32(tmp_path):
    detector = Detector(write_two_layers(tmp_path / "m.onnx"), backend="simulation")
    detector(np.full((64, 96, 3), 201, np.uint8))
    assert detector._backend.infer().boxes[0, 95, 0] == pytest.approx(20_000.25, abs=0.3)


@needs_bf16
def test_a_model_that_bf16_would_damage_runs_in_fp32(tmp_path, caplog):
    model = write_two_layers(tmp_path / "m.onnx", offset=3000.0)
    detector = Detector(model, device="cpu")
    assert (detector.backend, detector.precision) == ("openvino", "fp32")
    assert "differs" not in caplog.text
    assert Detector(model, precision="bf16").precision == "bf16"
    assert "in bf16 differs from onnxruntime" in caplog.text


def test_a_model_that_openvino_cannot_run_stays_on_onnx_runtime(tmp_path, monkeypatch):
    model = write_two_layers(tmp_path / "m.onnx", offset=0.5)

    def refuse(*arguments):
        raise RuntimeError("unsupported operation")

    monkeypatch.setattr(openvino_stage, "_compile", refuse)
    assert Detector(model, device="cpu").backend == "onnxruntime"
    with pytest.raises(ModelError, match="Use the onnxruntime backend"):
        Detector(model, backend="openvino")


def test_what_is_asked_for_by_name_never_falls_back(spots, monkeypatch):
    for backend in ("onnxruntime", "simulation"):
        with pytest.raises(OptionError, match="bf16 is for the openvino backend"):
            Detector(spots, backend=backend, precision="bf16")
    with pytest.raises(OptionError, match="runs on the CPU"):
        Detector(spots, backend="openvino", device=1)
    monkeypatch.setattr(openvino_library, "has_native_bf16", lambda: False)
    with pytest.raises(UnavailableError, match="needs a CPU with BF16"):
        Detector(spots, precision="bf16")
    assert Detector(spots, device="cpu").precision == "fp32"


def test_images_of_any_shape_share_one_compiled_network(yolov5n, monkeypatch):
    detector, compiled = Detector(yolov5n, backend="openvino", precision="fp32"), []
    reference = Detector(yolov5n, backend="onnxruntime")
    monkeypatch.setattr(openvino_stage, "_compile", compiled.append)
    for size in [(480, 640), (640, 200), (20, 640), (480, 640)]:
        found, expected = (
            each(probe(Size(*size)), score=1e-4)[:5] for each in (detector, reference)
        )
        assert len(found) == len(expected) > 0
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    assert not compiled


@pytest.mark.parametrize("same", [True, False])
def test_a_frequent_shape_is_compiled_without_changing_a_bit(yolov5n, monkeypatch, same):
    detector, frame = Detector(yolov5n, backend="openvino"), probe(Size(480, 640))
    stage, infer = detector._backend._stages[0], openvino_stage._infer
    if not same:
        monkeypatch.setattr(
            openvino_stage,
            "_infer",
            lambda request, arrays: [
                r + (request is not stage._general) for r in infer(request, arrays)
            ],
        )
    monkeypatch.setattr(openvino_stage, "_WORTH_SPECIALISING", 60)
    first = detector(frame[::-1], score=0.001)
    for _ in range(10):
        detector(frame)
        detector._backend.settle()
    assert list(stage._specialised) == ([((1, 3, 480, 640),)] if same else [])
    last = detector(frame[::-1], score=0.001)
    assert (last.boxes.tolist(), last.scores.tolist()) == (
        first.boxes.tolist(),
        first.scores.tolist(),
    )


@needs_bf16
@pytest.mark.parametrize(("factor", "precision"), [(2.0, "bf16"), (1.5, "fp32")])
def test_bf16_never_rounds_a_size(export, tmp_path, factor, precision):
    """A map of 259 cells would have 260 in BF16."""
    import torch

    from boxforge.export import Imported
    from boxforge.export.ultralytics import DistanceHead

    class Network(torch.nn.Sequential):
        def forward(self, images, valid_size):
            return [super().forward(images).abs()]

    torch.manual_seed(0)
    larger = torch.nn.Upsample(scale_factor=factor, recompute_scale_factor=True)
    network = Network(torch.nn.Conv2d(3, 8, 8, 8), larger, torch.nn.Conv2d(8, 6, 1))
    spec = Spec("test", "ab", Recipe(Size(96, 8 * 259), multiple=8))
    model = export(Imported(network, [DistanceHead(4, 1)], spec), tmp_path / "m.onnx").path
    default, reference = Detector(model, device="cpu"), Detector(model, backend="onnxruntime")
    assert (default.backend, default.precision) == ("openvino", precision)
    for each in (default, reference):
        each(probe(Size(16, 8 * 259)), score=0)
    assert default._backend.infer().status.tolist() == reference._backend.infer().status.tolist()


@needs_bf16
def test_the_default_keeps_the_ap_of_a_depthwise_network(yolo_fastest):
    folder, default = data_file("coco-val"), Detector(yolo_fastest, device="cpu")
    assert default.precision == "bf16"
    assert 100 * evaluate(default, folder, folder / "instances.json").ap > 14.20 - 0.2


INT8 = """
import json, boxforge
from boxforge.measure import compare
model, images = {!r}, {!r}
int8 = boxforge.Detector(model, backend="openvino", precision="int8")
found = compare(int8, boxforge.Detector(model, backend="onnxruntime"), images)
graph = int8._backend._stages[0]._general.get_compiled_model().get_runtime_model()
kernels = [node.get_rt_info()["primitiveType"].astype(str) for node in graph.get_ops()]
print(json.dumps([found.ap50, found.score_drift_size, kernels]))
"""


@pytest.mark.parametrize("instructions", ["ALL", "AVX2"])
def test_a_released_int8_plan_runs_in_integers_with_and_without_vnni(instructions):
    model = data_file("weights/yolo-fastest-format1.onnx")
    images = sorted(map(str, data_file("coco-val/images").iterdir()))[:30]
    printed = python(INT8.format(str(model), images), ONEDNN_MAX_CPU_ISA=instructions)
    agreement, drift, kernels = json.loads(printed)
    reference = Detector(model, backend="onnxruntime")
    judged = compare(Detector(model, backend="onnxruntime", precision="int8"), reference, images)
    assert agreement > judged.ap50 - 0.02
    assert 1e-3 < drift < judged.score_drift_size * 1.1
    assert sum("conv" in name or "1x1" in name for name in kernels if name.endswith("I8")) > 30
    assert instructions == "ALL" or not [
        name for name in kernels if "avx512" in name and "I8" in name
    ]


@pytest.mark.parametrize("name", ["yolo", "faster-rcnn", "rcnn"])
def test_with_amx_int8_has_no_free_dimension_and_finds_the_same(name, monkeypatch, tmp_path):
    images, image = write_probes(tmp_path / "images", 6), FOLDER / "picture.png"
    options = {"max_drop": 100, "method": "mse", "target": "cpu"}
    model = calibrate(FOLDER / f"format1-{name}.onnx", images, tmp_path / "m.onnx", **options).path
    expected = Detector(model, backend="openvino", precision="int8")(image)
    free, compile_ = [], openvino_stage._compile

    def watched(*arguments):
        request = compile_(*arguments)
        if any(node.get_type_name() == "FakeQuantize" for node in arguments[0].get_ops()):
            free.extend(port.partial_shape.is_dynamic for port in request.model_inputs)
        return request

    monkeypatch.setattr(openvino_library, "has_amx", lambda: True)
    monkeypatch.setattr(openvino_stage, "_compile", watched)
    found = Detector(model, backend="openvino", precision="int8")(image)
    assert free == [False] * len(free) != []
    np.testing.assert_allclose(found.scores[:3], expected.scores[:3], atol=0.03)


def test_it_connects_nowhere_and_writes_only_our_cache(spots, tmp_path):
    program = f"""
import sys
def refuse(event, arguments):
    if event.startswith(("socket.connect", "socket.getaddr", "urllib.")):
        print(event)
        raise OSError("refused by the test")
sys.addaudithook(refuse)
import boxforge
print(boxforge.Detector({str(spots)!r}, device="cpu").backend)
"""
    clean = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=clean | {"HOME": str(tmp_path)}) == b"openvino\n"
    assert [path.name for path in tmp_path.iterdir()] == [".cache"]


def test_a_version_that_always_reports_is_never_imported(spots, tmp_path):
    (old := tmp_path / "openvino_telemetry-2025.2.0.dist-info").mkdir()
    (old / "METADATA").write_text("Name: openvino-telemetry\nVersion: 2025.2.0\n")
    program = f"""
import sys, boxforge
sys.path.insert(0, {str(tmp_path)!r})
print(boxforge.Detector({str(spots)!r}, device="cpu").backend, "openvino" in sys.modules)
"""
    assert python(program) == "onnxruntime False\n"


@pytest.mark.parametrize("parent", ["pass", "kept = opened()", "opened().close()"])
def test_a_forked_worker_detects_and_exits_whatever_its_parent_did(spots, parent):
    program = f"""
import os, signal, numpy, boxforge
def opened():
    detector = boxforge.Detector({str(spots)!r}, device="cpu")
    assert len(detector(numpy.full((64, 96, 3), (0, 0, 255), "uint8"))) == 96
    return detector
{parent}
if not os.fork():
    signal.alarm(30)
    print(opened().backend, flush=True)
    raise SystemExit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(program).split() == ["openvino" if parent == "pass" else "onnxruntime", "7"]
