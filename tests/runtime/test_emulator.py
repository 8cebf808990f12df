"""The stand-ins for a GPU must fail where a GPU would."""

import numpy as np
import pytest

from boxforge import Detector, export_raw
from boxforge.doctor.forms import run_preprocess, scratch
from boxforge.errors import InferenceError
from boxforge.kernels import cuda, preprocess
from boxforge.recipe import Recipe, Size
from boxforge.runtime.engine import build
from boxforge.runtime.surface import surface
from boxforge.spec import Spec
from tests.emulator.kernels import IllegalAddressError
from tests.models import write_model

WHITE = np.full((8, 8, 3), 255, np.uint8)


def write_chain(path, first, shift, second):
    """Its one score, for a white image, is (first + shift - shift) * second."""
    body = """
        scaled = Conv (images, first)
        raised = Add (scaled, shift)
        active = Relu (raised)
        lowered = Sub (active, shift)
        logits = Conv (lowered, second)
        pooled = GlobalMaxPool (logits)
        rated = Reshape (pooled, flat)
        zeros = Sub (rated, rated)
        found = Add (zeros, box)
    """
    constants = {"first": np.reshape(first, (1, 3, 1, 1)), "shift": shift, "second": [[[[second]]]]}
    constants |= {"flat": [0, 1, 1], "box": [[[0.0, 0.0, 8.0, 8.0]]]}
    return write_model(path, body, constants, Spec("stub", ["white"], Recipe(Size(8, 8))))


@pytest.fixture(params=["simulation", "tensorrt"])
def score_of(request, monkeypatch):
    if request.param == "tensorrt":
        request.getfixturevalue("_tensorrt")
        request.getfixturevalue("emulator")
        monkeypatch.setattr(build, "check_engine", lambda *given: None)  # it would refuse these

    def score(model, precision):
        with Detector(model, backend=request.param, precision=precision) as detector:
            return detector(WHITE).scores.item()

    return score


def test_fp16_overflows_between_two_layers(score_of, tmp_path):
    model = write_chain(tmp_path / "m.onnx", [40_000.0, 40_000.0, 0.0], 1.0, 2.0**-17)
    assert score_of(model, "fp32") == pytest.approx(80_000 * 2.0**-17)
    with pytest.raises(InferenceError, match="NaN or infinity"):
        score_of(model, "fp16")


def test_fp16_rounds_between_two_layers(score_of, tmp_path):
    model = write_chain(tmp_path / "m.onnx", [0.75, 0.0, 0.0], 1024.0, 0.5)
    assert score_of(model, "fp32") == pytest.approx(0.375, abs=1e-4)
    shift = np.float16(1024)
    assert score_of(model, "fp16") == (np.float16(0.75) + shift - shift) * 0.5 == 0.5


@pytest.mark.parametrize("integrated", [False, True])
def test_a_kernel_is_refused_a_host_pointer_that_it_finds_in_memory(emulator, gpu, integrated):
    emulator.integrated, canvas = integrated, Size(8, 8)

    def read_from(address):
        frame = surface(address, WHITE.shape, None, "bgr", None)
        return run_preprocess(gpu, [frame], Recipe(canvas), canvas)

    with pytest.raises(IllegalAddressError, match=f"preprocess touched {WHITE.ctypes.data:#x}"):
        read_from(WHITE.ctypes.data)
    with scratch(gpu) as device:
        np.testing.assert_allclose(read_from(device.put(WHITE)), 1, rtol=1e-6)


@pytest.mark.parametrize("fault", ["unpinned", "too short", "another context's"])
def test_a_kernel_is_refused_an_argument_that_it_could_not_reach(emulator, gpu, fault):
    words = np.full(16, 4, np.uint32)  # `upload` copies as many times 16 bytes as the first says
    other = cuda.Device(0, "another", 89, cuda.driver().CUcontext(77))
    with scratch(other) as elsewhere:
        foreign = elsewhere.put(words)
        with scratch(gpu) as device:
            sources = {"unpinned": words.ctypes.data, "too short": device.put(words[:12])}
            preprocess.enqueue_upload(sources.get(fault, foreign), device.put(words), device.stream)
            with pytest.raises(IllegalAddressError, match="upload touched"):
                cuda.synchronize(device.stream)


def test_a_raw_graph_that_overflows_in_fp16_is_not_written(tmp_path):
    model = write_chain(tmp_path / "m.onnx", [60_000.0] * 3, 1.0, 2.0**-18)
    with pytest.raises(InferenceError, match="NaN or infinity"):
        export_raw(model, tmp_path / "raw.onnx")
    assert export_raw(model, tmp_path / "raw.onnx", precision="fp32").agreement.matched
