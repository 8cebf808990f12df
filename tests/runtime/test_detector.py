"""What a user sees of a `Detector`, on every backend."""

import io
import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image, ImageOps

from boxforge import BoxforgeError, Detector, draw
from boxforge.errors import InferenceError, ModelError, OptionError, UnavailableError
from boxforge.kernels import cuda
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from tests.models import spotted, write_fixed_detector

RED, GREEN, BLUE = range(3)
CROWD = spotted(*((row, column, BLUE, 255) for row in range(8) for column in range(12)))


def summary(found):
    return [(name, round(score, 2), box) for box, score, _, name in found]


def test_boxes_come_best_first_in_the_pictures_own_pixels(spots, backend):
    with Detector(spots, backend=backend) as detector:
        found = detector(spotted((1, 2, GREEN, 204), (7, 11, RED, 255), scale=3))
    assert summary(found) == [("red", 1.0, (264, 168, 288, 192)), ("grün", 0.8, (48, 24, 72, 48))]
    assert (found.boxes.dtype, found.width, found.height) == (np.float32, 288, 192)
    assert found[found.scores < 0.9].names == found[1].names == ["grün"]


def test_a_box_at_the_edge_is_clipped_and_one_in_the_padding_is_dropped(tmp_path, backend):
    boxes = [(100, 200, 300, 500.5), (100, 10, 300, 130)]
    model = write_fixed_detector(tmp_path / "m.onnx", boxes, [[0.95, 0.9]], size=(640, 640))
    with Detector(model, backend=backend) as detector:
        found = detector(np.zeros((1080, 1920, 3), np.uint8))
    assert found.boxes.tolist() == [[300, 180, 900, 1080]]


def test_thresholds_change_from_call_to_call(tmp_path, backend):
    boxes = [(0, 0, 20, 20), (0, 0, 20, 20), (0, 0, 20, 12), (40, 40, 60, 60)]
    scores = [[0.95, 0, 0.5, 0.01], [0.3, 0.8, 0, 0]]
    frame = np.zeros((64, 64, 3), np.uint8)
    with Detector(
        write_fixed_detector(tmp_path / "m.onnx", boxes, scores), backend=backend
    ) as detector:
        for overrides, expected in [
            ({}, [0.95, 0.8]),
            ({"score": 0.001}, [0.95, 0.8, 0.01]),
            ({"score": 0.9}, [0.95]),
            ({"iou": 0.7}, [0.95, 0.8, 0.5]),
            ({"iou": 1}, [0.95, 0.8, 0.5, 0.3]),
            ({"iou": 1, "best_class_only": True}, [0.95, 0.8, 0.5]),
            ({"agnostic": True}, [0.95]),
            ({"max_detections": 1}, [0.95]),
            ({}, [0.95, 0.8]),
        ]:
            assert detector(frame, **overrides).scores.tolist() == pytest.approx(expected), (
                overrides
            )


def test_a_cut_at_max_detections_is_reported(spots, backend):
    with Detector(spots, backend=backend, max_detections=96) as detector:
        assert not detector(CROWD).limit_reached
        assert detector(CROWD, max_detections=95).limit_reached
        with pytest.raises(OptionError, match="max_detections=97"):
            detector(CROWD, max_detections=97)


def test_each_picture_of_a_batch_equals_that_picture_alone(tiny, backend):
    first, second = probe(Size(120, 200)), probe(Size(333, 100))
    pictures = [first, np.zeros((50, 50, 3), np.uint8), second, first]
    with Detector(tiny, backend=backend, precision="fp32", batch=3) as detector:
        alone = [detector(picture, score=0.3) for picture in pictures]
        assert len(alone[0]) > 5
        for order in ([0, 1, 2, 3], [2, 0, 3, 1], [2], [1, 2, 0], []):
            results = detector.batch((pictures[index] for index in order), score=0.3)
            for index, found in zip(order, results, strict=True):
                np.testing.assert_allclose(found.boxes, alone[index].boxes, atol=0.01)
                np.testing.assert_allclose(found.scores, alone[index].scores, atol=1e-5)


def test_pictures_with_different_free_canvases_keep_their_order(yolov5n):
    pictures = [probe(Size(*size)) for size in [(200, 640), (640, 200), (210, 640)]]
    with Detector(yolov5n, backend="onnxruntime", batch=4) as detector:
        for picture, found in zip(pictures, detector.batch(pictures, score=0.01), strict=True):
            assert len(found)
            np.testing.assert_allclose(found.boxes, detector(picture, score=0.01).boxes, atol=0.01)


def test_an_empty_scene_between_crowds_is_empty_and_changes_no_result(spots, backend):
    with Detector(spots, backend=backend) as detector:
        first = detector(CROWD)
        before = summary(first)
        blank = detector(spotted())
        assert len(before) == 96
        assert summary(first) == before == summary(detector(CROWD))
    assert (blank.boxes.shape, blank.names) == ((0, 4), [])
    assert json.loads(json.dumps(blank.to_dict()))["detections"] == []
    np.testing.assert_array_equal(draw(spotted(), blank), spotted())


def test_nan_is_an_error_and_never_an_empty_scene(tmp_path, backend):
    model = write_fixed_detector(tmp_path / "m.onnx", [(0, 0, 9, 9)], [[np.nan]])
    with pytest.raises(InferenceError, match="NaN"), Detector(model, backend=backend) as detector:
        detector(spotted())


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_box_covers_its_mark_in_the_upright_picture(spots, tmp_path, tag):
    stored = np.zeros((60, 120, 3), np.uint8)
    stored[8:28, 80:100, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(stored).save(path := tmp_path / "phone.jpg", exif=exif, quality=95)
    mark = (
        ImageOps.exif_transpose(Image.open(path)).getchannel("R").point(lambda v: v > 128).getbbox()
    )
    with Detector(spots, backend="onnxruntime") as detector:
        for picture in (path, path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
            found = detector(picture, score=0.2)
            assert (found.width, found.height) == ((60, 120) if tag >= 5 else (120, 60))
            covered = [*found.boxes[:, :2].min(axis=0), *found.boxes[:, 2:].max(axis=0)]
            np.testing.assert_allclose(covered, mark, atol=12)


def test_views_of_an_array_give_what_a_copy_gives(spots, backend):
    frame = spotted((3, 4, RED, 255), scale=2)
    inset = np.pad(frame, ((5, 5), (7, 7), (0, 0)))[5:-5, 7:-7]
    views = [inset, frame[..., ::-1].copy()[..., ::-1], np.asfortranarray(frame)]
    with Detector(spots, backend=backend) as detector:
        for view in views:
            assert summary(detector(view)) == [("red", 1.0, (64, 48, 80, 64))]
        assert detector(frame, channels="rgb").names == ["blue"]


def test_a_closed_detector_says_so(spots, backend):
    with Detector(spots, backend=backend) as detector:
        pass
    detector.close()
    with pytest.raises(BoxforgeError, match="closed"):
        detector(CROWD)


def test_auto_takes_the_gpu_in_fp16(spots, gpu):
    with Detector(spots) as detector:
        assert (detector.device, detector.precision) == (gpu.name, "fp16")


@pytest.mark.skipif(cuda.has_gpu(), reason="this is about machines with no GPU")
@pytest.mark.parametrize(
    "asked", [{"backend": "tensorrt"}, {"backend": "torch"}, {"precision": "fp16"}]
)
def test_what_is_asked_for_by_name_never_falls_back(spots, asked):
    assert Detector(spots).backend == ("openvino" if find_spec("openvino") else "onnxruntime")
    with pytest.raises(UnavailableError, match="NVIDIA GPU"):
        Detector(spots, **asked)


def test_a_file_that_is_not_our_model_is_refused(spots, tmp_path, backend):
    import onnx

    foreign = onnx.load(spots)
    del foreign.metadata_props[:]
    for name, content, message in [
        ("foreign.onnx", foreign.SerializeToString(), "not written by boxforge"),
        ("cut.onnx", spots.read_bytes()[:999], "cut off"),
        ("best.pt", b"PK", "boxforge export"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ModelError, match=message):
            Detector(tmp_path / name, backend=backend)


def test_the_runtime_needs_neither_torch_nor_onnx_nor_cuda(spots):
    Detector(spots, device="cpu")  # the first start tunes its graph, with onnx
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "polygraphy", "cuda"]))
import boxforge, numpy
print(len(boxforge.Detector({str(spots)!r})(numpy.full((64, 96, 3), (0, 0, 255), "uint8"))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "96\n"


def test_habits_from_other_libraries_get_the_way_to_say_it_here(spots):
    detector = Detector(spots, backend="onnxruntime")
    with pytest.raises(OptionError, match="conf is not one of score"):
        detector(CROWD, conf=0.5)
    with pytest.raises(OptionError, match="a GPU's number or 'cpu'"):
        Detector(spots, device="cuda:0")
    with pytest.raises(BoxforgeError, match="list of pictures"):
        detector.batch(CROWD)
    found = detector(CROWD)
    with pytest.raises(TypeError, match="is a list"):
        found[found.names == "blue"]


def test_a_result_keeps_the_timings_of_its_own_run(spots, monkeypatch):
    now, step = [0.0], [1.0]

    def clock():
        now[0] += step[0]
        return now[0]

    monkeypatch.setattr("boxforge.runtime.detector.perf_counter", clock)
    detector = Detector(spots, device="cpu")
    first, step[0] = detector(CROWD), 10.0
    second = detector(CROWD)
    assert (first.stages.infer, second.stages.infer, first[:1].stages.infer) == (1, 10, 1)
