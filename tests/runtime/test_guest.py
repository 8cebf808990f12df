"""Inside another's process: threads, forks, and weeks of work."""

import ctypes
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from boxforge import Detector
from boxforge.errors import BoxforgeError
from tests.camera import number_in, numbered
from tests.models import write_fixed_detector


def test_eight_threads_each_get_their_own_answer(spots, backend, request):
    calls = 25 if "emulator" in request.fixturenames else 200
    with Detector(spots, backend=backend) as detector, ThreadPoolExecutor(8) as pool:

        def answers(number):
            return {number_in(detector(numbered(number))) for _ in range(calls)}

        assert list(pool.map(answers, range(1, 9))) == [{number} for number in range(1, 9)]


@pytest.mark.parametrize("torch_at", ["never", "torch first", "torch last"])
@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_fork_gets_an_error_and_exit_by_exception_is_clean(spots, torch_at, name):
    program = f"""
import os, sys, numpy
{"import torch" * (torch_at == "torch first")}
import boxforge
from boxforge.runtime.backends import onnxruntime
onnxruntime.default_threads = lambda: 2
detector = boxforge.Detector({str(spots)!r}, backend={name!r})
{"import torch" * (torch_at == "torch last")}
frame = numpy.full((64, 96, 3), (0, 0, 255), "uint8")
detector(frame)
if not os.fork():
    try:
        detector(frame)
    except boxforge.BoxforgeError as error:
        print(error)
    detector.close()
    del detector
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), len(detector(frame)))
stream = detector.stream([frame] * 99)
next(stream)
raise KeyError("ours")
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=30
    )
    assert re.fullmatch(r"This detector was opened before a fork.*\n7 96\n", result.stdout)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "KeyError: 'ours'")


def test_a_forked_child_cannot_open_the_gpu_or_free_its_parents_memory(
    spots, emulator, gpu_backend
):
    with Detector(spots, backend=gpu_backend) as detector, pytest.MonkeyPatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        emulator.calls.clear()
        with pytest.raises(BoxforgeError, match="forked"):
            Detector(spots)
        detector.close()
        assert not emulator.calls


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the holes that earlier tests left count, once reused
    status = Path("/proc/self/status").read_text()
    memory, threads = (
        int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "Threads")
    )
    return np.array([memory / 1024, threads, len(list(Path("/proc/self/fd").iterdir()))])


@pytest.fixture(scope="module")
def smallest(folder):
    return write_fixed_detector(folder / "smallest.onnx", [(0, 0, 4, 4)], [[0.9]], size=(8, 8))


def test_10000_frames_of_changing_size_leave_everything_flat(smallest, backend, request):
    random = np.random.default_rng(0)
    whole = np.zeros((300, 300, 3), np.uint8)

    def frames(count):
        return (whole[:height, :width] for height, width in random.integers(200, 300, (count, 2)))

    emulated = "emulator" in request.fixturenames
    with Detector(smallest, backend=backend, batch=4) as detector:
        assert sum(len(found) for _, found in detector.stream(frames(300))) == 300
        before = usage()
        count = 1000 if emulated else 5000  # the emulated device takes milliseconds for each
        assert sum(len(detector(frame)) for frame in frames(count)) == count
        assert sum(len(found) for _, found in detector.stream(frames(count))) == count
        assert (usage() - before <= (8, 0, 0)).all()


def test_100_opens_and_100_failed_ones_leave_everything_flat(smallest, backend, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(smallest.read_bytes()[:500])

    def cycle(count):
        for _ in range(count):
            with Detector(smallest, backend=backend) as detector:
                assert len(next(detector.stream([numbered(0)[:64, :64]]))[1]) == 1
            with pytest.raises(BoxforgeError):
                Detector(cut, backend=backend)
        return usage()

    before = cycle(10)
    assert (cycle(100) - before <= (15, 0, 0)).all()  # the emulator checks the device's memory


def test_onnx_runtime_keeps_no_record_to_report(spots, tmp_path):
    """With its telemetry on, it writes a device's identifier under the home folder."""
    clean = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
    program = f"import boxforge, os; boxforge.Detector({str(spots)!r}, device='cpu'); "
    program += "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=clean | {"HOME": str(tmp_path)}) == b"1\n"
    files = (path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file())
    assert {path.parts[:2] for path in files} == {(".cache", "boxforge")}
