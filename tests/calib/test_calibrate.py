import json
import shutil
import subprocess

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

from boxforge import Detector, build_engine
from boxforge.calib import calibrate, search
from boxforge.calib.estimate import Loss, jackknife
from boxforge.calib.sample import gather
from boxforge.errors import (
    BudgetError,
    CheckError,
    LabelError,
    ModelError,
    PictureError,
    UnavailableError,
)
from boxforge.graph.int8.plan import PATTERN_NAMES, Plan, Range, store_plans, stored_plan
from boxforge.kernels import cuda
from boxforge.measure import compare, evaluate
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from boxforge.runtime.model_file import read_model
from tests.cli.run import boxforge_after, run
from tests.models import write_probes
from tests.outside import data_file


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_probes(tmp_path_factory.mktemp("pictures"), 64)


@pytest.fixture(scope="module")
def calibrated(tiny, pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return calibrate(tiny, pictures, folder / "int8.onnx", max_drop=10, report=folder / "report")


def test_yolov5n_keeps_its_accuracy_under_both_patterns(yolov5n, tmp_path):
    result = calibrate(yolov5n, data_file("coco-calib"), tmp_path / "int8.onnx")
    assert min(found.share for found in result.patterns.values()) >= 0.85
    assert max(found.loss.points for found in result.patterns.values()) <= 0.5
    folder = data_file("coco-val")

    def ap(backend, precision):
        detector = Detector(result.path, backend=backend, precision=precision, size=640)
        assert detector(data_file("darknet/data/dog.jpg"))[:2].scores == pytest.approx(
            [0.76, 0.70], abs=0.08
        )
        return 100 * evaluate(detector, folder, folder / "instances.json").ap

    full = ap("onnxruntime", "fp32")
    assert full == pytest.approx(30.46, abs=0.2)
    # One draw is noisy by 0.4 points. benchmarks/int8.py holds the mean of three to 0.5.
    assert min(ap(name, "int8") for name in ("onnxruntime", "openvino", "simulation")) > full - 0.9


def test_the_fp32_model_stays_as_good_as_it_was(tiny, calibrated):
    onnx.checker.check_model(calibrated.path, full_check=True)
    before, after = (Detector(path, backend="onnxruntime") for path in (tiny, calibrated.path))
    frame = probe(Size(100, 150))
    assert after.precision == "fp32"
    np.testing.assert_allclose(after(frame).boxes, before(frame).boxes, atol=1e-3)
    assert "Budget 10: met" in run("inspect", calibrated.path).out


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "simulation"])
def test_int8_finds_what_fp32_finds_and_is_not_fp32(calibrated, backend):
    int8 = Detector(calibrated.path, backend=backend, precision="int8", batch=2)
    found = compare(int8, Detector(calibrated.path, backend="onnxruntime"), [probe(Size(100, 150))])
    assert found.ap50 > 0.8
    assert 1e-4 < found.score_drift_size < 0.05


def test_the_report_has_the_figures_a_plot_and_the_worst_pictures(calibrated):
    folder = calibrated.path.with_name("report")
    figures = json.loads((folder / "report.json").read_bytes())
    assert (figures["searched"], figures["held_out"], figures["verdict"]) == (40, 24, "met")
    assert [tally["score"] for tally in figures["patterns"]["cpu"]["agreement"]["tallies"]] == [0.5]
    assert "too few channels" in figures["patterns"]["tensorrt"]["layers"][1]["reason"]
    assert cv2.imread(str(folder / "sensitivity.png")).any()
    assert cv2.imread(str(folder / "worst-4.png")).shape[1] > 96


def test_a_tighter_budget_leaves_more_in_float(tiny, pictures, calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "LEAST_SHARE", 0.01)
    loose = calibrated.patterns["tensorrt"]
    tight = calibrate(
        tiny, pictures, tmp_path / "m.onnx", max_drop=loose.loss.points * 0.7, target="tensorrt"
    ).patterns["tensorrt"]
    assert tight.share < loose.share
    assert [layer.int8 for layer in loose.layers] == [False, False, True, True, True]
    assert tight.loss.points < loose.loss.points * 0.8
    assert all(
        "alone it would lose" in layer.reason for layer in tight.layers[2:] if not layer.int8
    )


def test_a_budget_that_only_float_can_meet_writes_nothing(tiny, pictures, tmp_path):
    with pytest.raises(BudgetError, match="INT8 would gain nothing"):
        calibrate(tiny, pictures, tmp_path / "m.onnx", max_drop=1e-4)
    assert not list(tmp_path.iterdir())


def test_labels_give_a_measured_loss(tiny, pictures, tmp_path):
    detector = Detector(tiny, backend="onnxruntime")
    for path in pictures.iterdir():  # model-labelled
        found = detector(path)
        sides = np.array([found.width, found.height] * 2)
        centred = np.hstack(
            [(found.boxes[:, :2] + found.boxes[:, 2:]) / 2, found.boxes[:, 2:] - found.boxes[:, :2]]
        )
        np.savetxt(
            tmp_path / f"{path.stem}.txt", np.column_stack([found.class_ids, centred / sides])
        )
    result = calibrate(tiny, pictures, tmp_path / "m.onnx", labels=tmp_path, max_drop=60)
    held_out = [
        path for index, path in enumerate(sorted(pictures.iterdir())) if index % 8 in (1, 3, 6)
    ]
    int8 = Detector(result.path, backend="onnxruntime", precision="int8")
    assert (result.labelled, result.ap) == (True, pytest.approx(100, abs=0.5))
    lost = evaluate(detector, held_out, tmp_path).ap - evaluate(int8, held_out, tmp_path).ap
    assert result.patterns["cpu"].loss.points == pytest.approx(100 * lost, abs=0.01)


def test_calibration_sees_the_tensor_that_inference_sees(tiny, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for index in range(4):
        Image.fromarray(probe(Size(120, 60 + index))).save(tmp_path / f"{index}.jpg", exif=exif)
    detector = Detector(tiny, backend="onnxruntime")
    sample = gather(tmp_path, detector.spec, None, tmp_path).usable[0]
    assert detector(sample.name).width == 120
    np.testing.assert_array_equal(
        sample.feeds(detector.spec)["images"], detector._backend.feeds["images"]
    )


def test_unusable_pictures_are_counted_and_too_few_are_inconclusive(tiny, tmp_path):
    folder = write_probes(tmp_path / "pictures", 8)
    (folder / "corrupt.jpg").write_text("<html>")
    cv2.imwrite(str(folder / "black.png"), np.zeros((50, 50, 3), np.uint8))
    shutil.copy(folder / "0.png", folder / "copy.png")
    printed = run(
        "calibrate", tiny, "--images", folder, "-o", tmp_path / "m.onnx", "--max-drop", 20
    )
    assert "5 searched, 3 held out for the verdict, 3 skipped" in printed.out
    assert "inconclusive" in printed.out


def test_no_usable_data_is_refused(tiny, tmp_path):
    with pytest.raises(PictureError, match="holds no pictures"):
        calibrate(tiny, tmp_path, tmp_path / "m.onnx")
    for level in range(6):
        cv2.imwrite(str(tmp_path / f"{level}.png"), np.full((50, 50, 3), level, np.uint8))
    with pytest.raises(PictureError, match="0 usable pictures, after skipping 6"):
        calibrate(tiny, tmp_path, tmp_path / "m.onnx")


def test_an_interrupted_run_leaves_the_model_as_it_was(tiny, pictures, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("boxforge.calib.judge.Judge.speed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate(shutil.copy(tiny, tmp_path), pictures, max_drop=10)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [tiny.read_bytes()]


def test_a_video_is_split_in_runs_and_needs_no_torch(tiny, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 64)
    )
    for index in range(48):
        writer.write(probe(Size(64, 200))[:, index : index + 96].copy())
    writer.release()
    _, held_out = gather(tmp_path / "clip.avi", read_model(tiny)[1], None, tmp_path).split()
    assert [sample.name.split()[-1] for sample in held_out[:4]] == ["3", "4", "5", "9"]
    command = boxforge_after("sys.modules.update(torch=None, cuda=None)")
    words = [
        "calibrate",
        tiny,
        "--images",
        "clip.avi",
        "-o",
        "m.onnx",
        "--max-drop",
        "20",
        "--json",
    ]
    printed = subprocess.check_output([*command, *words], cwd=tmp_path)
    assert json.loads(printed)["held_out"] == 18


def test_the_interval_is_the_standard_one_for_a_mean():
    values = np.random.default_rng(0).normal(size=12)
    loss = jackknife(lambda chosen: values[chosen].mean(), 12)
    assert loss.high - loss.points == pytest.approx(1.796 * values.std(ddof=1) / 12**0.5)
    verdicts = [Loss(0.4, 0.3, 0.5, 48).verdict(budget) for budget in (0.5, 0.45, 0.25)]
    assert verdicts == ["met", "inconclusive", "missed"]


def test_int8_without_a_plan_says_how_to_get_one(tiny):
    with pytest.raises(ModelError, match="boxforge calibrate"):
        Detector(tiny, backend="onnxruntime", precision="int8")
    assert "--images" in run("build", tiny, "--precision", "int8", status=1).err


@pytest.mark.usefixtures("gpu", "_tensorrt")
def test_build_calibrates_checks_and_races_fp16_in_one_command(tiny_weights, pictures, tmp_path):
    options = [
        "--precision",
        "int8",
        "--images",
        pictures,
        "--max-drop",
        10,
        "-o",
        tmp_path / "a.engine",
    ]
    printed = " ".join(run("build", tiny_weights, *options).out.split())
    for expected in ("in INT8 3 of 5 layers", "pictures agree", "speed FP16"):
        assert expected in printed
    with Detector(tmp_path / "a.engine") as detector:
        assert detector.precision == "int8"
        assert len(detector(probe(Size(100, 150))))


@pytest.mark.usefixtures("gpu", "_tensorrt")
def test_scales_ten_times_too_small_fail_the_check(calibrated, pictures, tmp_path):
    model, _ = read_model(calibrated.path)
    plans = {pattern: stored_plan(model, pattern) for pattern in PATTERN_NAMES}
    shrunk = {
        name: Range(low / 10, high / 10) for name, (low, high) in plans["tensorrt"].ranges.items()
    }
    store_plans(model, plans | {"tensorrt": Plan(plans["tensorrt"].layers, shrunk)})
    ir.save(model, tmp_path / "damaged.onnx")
    assert build_engine(calibrated.path, precision="int8", images=pictures).agreement.matched > 500
    with pytest.raises(CheckError, match="int8 differs"):
        build_engine(tmp_path / "damaged.onnx", precision="int8", images=pictures)


def test_a_device_or_a_backend_without_int8_is_an_error(calibrated, emulator):
    emulator.name, emulator.sm = "Tegra X1", 53
    assert cuda.open_device(0).sm == 53
    for backend, message in [("tensorrt", "has no INT8 arithmetic"), ("torch", "has no INT8")]:
        with pytest.raises(UnavailableError, match=message):
            Detector(calibrated.path, backend=backend, precision="int8")


def test_calibrating_again_in_place_gives_the_same_file(tiny, tmp_path):
    model, folder = shutil.copy(tiny, tmp_path), write_probes(tmp_path / "pictures", 8)
    first = calibrate(model, folder).path.read_bytes()
    assert calibrate(model, folder).path.read_bytes() == first != tiny.read_bytes()


def test_labels_that_the_model_cannot_score_on_are_refused(tiny, pictures, tmp_path):
    for path in pictures.iterdir():
        (tmp_path / f"{path.stem}.txt").write_text("0 0.5 0.5 0.01 0.01")
    with pytest.raises(LabelError, match="cannot show a loss"):
        calibrate(tiny, pictures, tmp_path / "m.onnx", labels=tmp_path)


@pytest.mark.usefixtures("_tensorrt")
def test_build_holds_a_calibrated_model_to_a_new_budget(calibrated, pictures, tmp_path):
    options = ["--precision", "int8", "--images", pictures, "--sm", 89, "-o", tmp_path / "a.engine"]
    assert (
        "gain nothing" in run("build", calibrated.path, *options, "--max-drop", 1e-4, status=1).err
    )


@pytest.mark.parametrize("still_misses", [False, True])
def test_a_plan_that_misses_is_tightened_once_and_never_called_met(
    tiny, pictures, tmp_path, monkeypatch, still_misses
):
    losses = [Loss(15, 14, 16, 24), Loss(15, 14, 16, 24) if still_misses else Loss(1, 0, 2, 24)]
    monkeypatch.setattr("boxforge.calib.judge.from_drift", lambda *arguments: losses.pop(0))
    monkeypatch.setattr(search, "LEAST_SHARE", 0.01)
    options = {"max_drop": 10, "target": "tensorrt"}
    if still_misses:
        with pytest.raises(BudgetError, match="Budget 10: missed"):
            calibrate(tiny, pictures, tmp_path / "m.onnx", **options)
        assert not list(tmp_path.iterdir())
    else:
        result = calibrate(tiny, pictures, tmp_path / "m.onnx", **options)
        assert result.verdict == "inconclusive"
        assert len(stored_plan(read_model(result.path)[0], "tensorrt").layers) < 3
