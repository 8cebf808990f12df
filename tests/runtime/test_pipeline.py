"""The GPU pipeline from the inside: what it asks of the driver, and when."""

import gc
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from boxforge import Detector
from boxforge.recipe import Size
from boxforge.runtime.backends.torch.program import Program, Weights
from boxforge.runtime.check import probe
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options
from tests.models import spotted
from tests.outside import missing


def test_a_frame_of_any_size_at_any_threshold_is_one_graph_launch(spots, emulator, gpu_backend):
    with Detector(spots, backend=gpu_backend) as detector:
        detector(spotted())
        emulator.calls.clear()
        for scale, score in [(1, 0.5), (16, 0.9), (3, 0.1)]:
            found = detector(spotted((2, 5, 0, 255), (0, 0, 1, 200), scale=scale), score=score)
            assert len(found) == (1 if score == 0.9 else 2)
            assert found.boxes[0].tolist() == [edge * scale for edge in (40, 16, 48, 24)]
        per_frame = ["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"]
        # The frame of 4.5 MiB is sent ahead of its graph, in five strips.
        ahead = Counter(cuCtxPushCurrent=1, cuMemcpyHtoDAsync=5, cuCtxPopCurrent=1)
        assert emulator.calls == Counter(per_frame * 3) + ahead


def test_a_frame_beyond_full_hd_grows_the_buffers(spots, gpu_backend):
    with Detector(spots, backend=gpu_backend) as detector:
        for scale in (1, 32, 1, 50):
            found = detector(spotted((7, 11, 2, 255), scale=scale))
            assert found.boxes.tolist() == [[edge * scale for edge in (88, 56, 96, 64)]]


def test_a_detector_that_is_dropped_frees_its_memory(spots, emulator, gpu_backend):
    detector = Detector(spots, backend=gpu_backend)
    detector(spotted())
    assert emulator.memory
    del detector
    gc.collect()
    assert not emulator.memory


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_gpu_finds_what_the_cpu_finds(tiny, gpu_backend, precision):
    frame = probe(Size(300, 400))
    expected = Detector(tiny, backend="onnxruntime")(frame, score=0.2, iou=1, max_detections=20)
    with Detector(tiny, backend=gpu_backend, precision=precision) as detector:
        found = detector(frame, score=0.2, iou=1)
    assert len(expected) == 20
    for box, score, class_id, _ in expected:
        same = found[(found.class_ids == class_id) & (abs(found.scores - score) < 0.01)]
        assert np.abs(same.boxes - box).max(axis=1).min() < 1


@pytest.mark.parametrize("name", ["tiny", "yolov5n", "detr"])
def test_torch_never_reads_a_value_or_mixes_devices(request, name):
    """Meta tensors have no values, and refuse to mix with the CPU's, as a GPU's do."""
    model, spec = read_model(request.getfixturevalue(name))
    graph = Compiled.choose(spec, Options(size=Size(64, 96)), raw=True).lower(model, 2).graph
    program = Program(graph, Weights(torch.device("meta")))
    inputs = [
        torch.empty(
            value.shape.numpy(), dtype=getattr(torch, value.dtype.numpy().name), device="meta"
        )
        for value in program.inputs
    ]
    boxes, scores = program.run(inputs)
    assert scores.shape == (2, len(spec.names), boxes.shape[1])


def test_the_runtime_and_the_plugin_fit_mainline_tensorrt(spots, emulator):
    """In a process of its own, since two TensorRTs cannot share one."""
    if subprocess.run([sys.executable, "-c", "import tensorrt_lean_bindings"]).returncode:
        missing("TensorRT's lean runtime is not installed")
    command = [sys.executable, "-m", "tests.runtime.on_mainline", spots]
    assert (
        subprocess.check_output(command, text=True)
        == "tensorrt ['red'] [[16.0, 8.0, 24.0, 16.0]]\n"
    )


def test_torch_leaves_the_applications_precision_settings_as_they_were(spots, gpu):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = conv.fp32_precision, matmul.fp32_precision
    conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
    try:
        with Detector(spots, backend="torch") as detector:
            assert len(detector(spotted((0, 0, 0, 255)))) == 1
        assert (conv.fp32_precision, matmul.fp32_precision) == ("ieee", "tf32")
        assert gc.isenabled()
    finally:
        conv.fp32_precision, matmul.fp32_precision = before


def test_torch_has_one_memory_pool_for_all_batch_sizes_also_after_the_buffers_grow(spots, emulator):
    with Detector(spots, backend="torch", batch=3) as detector:
        for scale in (1, 25):
            frame = spotted((0, 0, 0, 255), scale=scale)
            for count in (3, 2, 1):
                assert list(map(len, detector.batch([frame] * count))) == [1] * count
            assert list((+emulator.torch_pools).values()) == [3]
    assert not +emulator.torch_pools


def test_a_stream_that_torch_has_seen_goes_to_the_next_detector(spots, emulator):
    for _ in range(3):
        with Detector(spots, backend="torch") as detector:
            assert len(detector(spotted((0, 0, 0, 255)))) == 1
    assert (emulator.calls["cuStreamCreate"], emulator.calls["cuStreamDestroy"]) == (1, 0)
