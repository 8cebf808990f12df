"""The GPU benchmarks run on the emulated device and agree with their peers. No time is judged."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from benchmarks import contest, kernels
from benchmarks import gpu as gpu_benchmark
from benchmarks.material import Material
from boxforge.kernels import cuda
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from tests.outside import data_file


def test_the_kernel_benchmarks_compare_equal_work(emulator, gpu, monkeypatch):
    def on_the_device(tensor, address_of=torch.Tensor.data_ptr):
        storage = tensor.untyped_storage()
        emulator.adopt(storage, storage.data_ptr(), storage.nbytes())
        return address_of(tensor)

    monkeypatch.setattr(torch.Tensor, "data_ptr", on_the_device)
    bench = kernels.Bench(cuda.Resources(), device="cpu", runs=1)
    with gpu:
        assert bench.nms(300, 5).same
        for dtype in (torch.float16, torch.float32):
            assert bench.roi_pool(20, dtype, channels=8).same
            assert bench.roi_align(20, dtype, channels=8).same


@pytest.mark.usefixtures("_tensorrt")
def test_the_gpu_contest_runs_and_lists_what_cannot(emulator, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(contest, "new_pool", lambda: ThreadPoolExecutor(1))  # to see the emulator
    monkeypatch.setattr(contest, "_opened", {})
    entrants = list(
        gpu_benchmark.entrants("YOLO11n", Material(data_file(""), tmp_path), None, "cpu")
    )
    entrants = [each for each in entrants if each.name not in ("compiled", "Ultralytics' TensorRT")]
    race = contest.Contest(entrants, batch=1, turns=1, seconds=0)
    outcomes = race.run([probe(Size(640, 640))], 0.02)
    gpu_benchmark.report("YOLO11n", outcomes)
    race.close()
    contest._opened.clear()
    gc.collect()
    assert list(race.not_run) == ["EfficientNMS at 0.25"]  # TensorRT-RTX has no such plugin
    for name in ("boxforge, tensorrt", "its predictor"):
        assert contest.agreement(outcomes["boxforge, torch"].found, outcomes[name].found, 0.8) > 0.9
    assert "1.00x" in capsys.readouterr().out


def test_only_the_peers_processes_are_told_that_this_is_ci(monkeypatch):
    """In the tests' own, a test that lacks its data would then fail instead of skipping."""
    monkeypatch.delenv("CI", raising=False)
    command = [sys.executable, "-c", "import os, benchmarks.contest; print(os.getenv('CI'))"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1]) == b"None\n"
    with contest.new_pool() as pool:
        assert pool.submit(os.getenv, "CI").result() == "true"
