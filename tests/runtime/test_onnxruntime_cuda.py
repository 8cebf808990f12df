"""The calls for onnxruntime-gpu, answered by the CPU's build: real binding, and no CUDA."""

import numpy as np
import onnx
import onnxruntime
import pytest

from boxforge import Detector
from boxforge.errors import InferenceError, UnavailableError
from boxforge.kernels import cuda
from boxforge.recipe import Recipe, Size
from boxforge.runtime.backends.onnxruntime import CUDA
from boxforge.runtime.check import probe
from boxforge.spec import Spec
from tests.camera import number_in, numbered
from tests.models import spotted, write_fixed_detector, write_model
from tests.test_released import FOLDER


@pytest.fixture
def on_gpu():
    """The models that were given to the CUDA provider."""
    return []


@pytest.fixture
def asked(monkeypatch, on_gpu):
    """What was asked of CUDA. Only GPU 0 starts."""
    asked, real = [], onnxruntime.OrtValue.ortvalue_from_shape_and_type

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            if providers[0][0] == CUDA:
                asked.extend(providers)
                on_gpu.append(onnx.load_from_string(model))
            self.starts = providers[0] == (CUDA, {"device_id": 0, "use_tf32": 0})
            super().__init__(model, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return [CUDA] * self.starts + super().get_providers()

    def allocate(shape, dtype, *place):
        asked.append(place)
        return real(shape, dtype)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_shape_and_type", allocate)
    monkeypatch.setattr(cuda, "has_gpu", lambda: False)  # as without cuda-bindings
    return asked


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_it_runs_with_its_input_bound_once_for_each_batch_size(spots, asked, precision):
    with Detector(spots, precision=precision, batch=2) as detector:
        assert str(detector) == f"onnxruntime ({precision.replace('auto', 'fp16')}, GPU 0)"
        assert list(map(number_in, detector.batch(map(numbered, range(7))))) == list(range(7))
        assert len(detector(numbered(7), max_detections=2)) == 2
    assert asked[1:] == [("cuda", 0)] * 2


def test_the_cpu_can_still_be_had_and_a_gpu_that_does_not_start_is_an_error(spots, asked):
    assert Detector(spots, device="cpu").device == "CPU"
    with pytest.raises(UnavailableError, match="could not start on GPU 1"):
        Detector(spots, backend="onnxruntime", device=1)


def test_only_the_rows_with_a_candidate_leave_the_gpu_and_it_runs_no_nms(spots, asked, on_gpu):
    with Detector(spots, batch=2) as detector:
        found = detector.batch([spotted((1, 2, 0, 255)), spotted((7, 11, 2, 255), (3, 3, 1, 99))])
        boxes, scores = detector._backend._binding.copy_outputs_to_cpu()
    assert [each.boxes.tolist() for each in found] == [[[16, 8, 24, 16]], [[88, 56, 96, 64]]]
    assert (boxes.shape, scores.shape) == ((2, 3, 4), (2, 3, 3))  # of 96; the first always comes
    assert b"NonMaxSuppression" not in on_gpu[0].SerializeToString()


@pytest.mark.parametrize("name", ["format1-yolo", "format1-faster-rcnn"])
@pytest.mark.parametrize("thresholds", [{}, {"agnostic": True, "iou": 0.3}, {"score": 0.999}])
def test_it_finds_what_the_whole_graph_finds(asked, name, thresholds):
    model, image = FOLDER / f"{name}.onnx", FOLDER / "picture.png"
    expected = Detector(model, backend="simulation", precision="fp32")(image, **thresholds)
    found = Detector(model, precision="fp32")(image, **thresholds)
    assert asked
    assert (found.names, bool(found.names)) == (expected.names, "score" not in thresholds)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)


def test_a_score_that_is_nan_is_still_reported(asked, tmp_path):
    model = write_fixed_detector(tmp_path / "m.onnx", [[0, 0, 8, 8]] * 2, [[0.9, np.nan]])
    with pytest.raises(InferenceError, match="NaN or infinity"):
        Detector(model)(spotted())
    assert asked


@pytest.mark.parametrize(
    ("pad", "dilation", "opset"), [("edge", 1, 18), ("wrap", 1, 19), ("edge", 2, 19)]
)
def test_resize_and_pad_come_in_an_opset_that_old_versions_run_on_the_gpu(
    asked, on_gpu, tmp_path, pad, dilation, opset
):
    body = f"""
        padded = Pad <mode = "{pad}"> (images, pads)
        doubled = Resize (padded, , scales)
        pooled = AveragePool <kernel_shape = [4, 4], dilations = [{dilation}, 1]> (doubled)
        corner = Slice (pooled, starts, ends, axes)
        rated = Reshape (corner, flat)
        found = Identity (box)
    """
    constants = {"pads": [0, 0, 1, 1] * 2, "scales": [1.0, 1.0, 2.0, 2.0], "flat": [1, 3, 1]}
    constants |= {"starts": [0, 0], "ends": [1, 1], "axes": [2, 3], "box": [[[0.0, 0, 8, 8]]]}
    spec = Spec("stub", list("rgb"), Recipe(Size(32, 32)))
    model, image = write_model(tmp_path / "m.onnx", body, constants, spec), probe(Size(32, 32))
    expected = Detector(model, device="cpu")(image, score=0)
    found = Detector(model, precision="fp32")(image, score=0)
    assert len(found) == 3
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
    assert {each.domain: each.version for each in on_gpu[0].opset_import}[""] == opset
