"""Small models that use every plugin, through each GPU backend that is installed."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import onnx_ir as ir

from boxforge.calib import calibrate
from boxforge.doctor import models
from boxforge.doctor.finding import Finding, attempt
from boxforge.kernels import cuda, tensorrt
from boxforge.recipe import Size
from boxforge.runtime.backends.choice import open_backend, torch_sees_gpu
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend, has_cuda
from boxforge.runtime.check import Agreement, check, check_frames, probe
from boxforge.runtime.options import BackendName, Options
from boxforge.runtime.pictures import save_picture
from boxforge.spec import Precision


def check_engines(gpu: cuda.Device) -> Iterator[Finding]:
    runs: list[tuple[BackendName, Precision]] = []
    runs += [("tensorrt", "fp16"), ("tensorrt", "int8")] if tensorrt.module_name() else []
    runs += [("torch", "fp16")] if torch_sees_gpu() else []
    runs += [("onnxruntime", "fp16")] if has_cuda() else []
    if not runs:
        yield Finding("backends", "absent", "Nothing here can run a model on the GPU.")
    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
        for backend, precision in runs:
            for suffix, make in ((", YOLO", models.yolo), ("", models.rcnn)):
                run = partial(_run, Path(folder), make, backend, precision, gpu)
                yield attempt(f"{backend}, {precision}{suffix}", run)


def _run(
    folder: Path,
    make: Callable[[], ir.Model],
    backend: BackendName,
    precision: Precision,
    gpu: cuda.Device,
) -> Agreement:
    ir.save(make(), model := folder / "small.onnx")
    if precision == "int8":
        for index in range(8):
            save_picture(probe(Size(64, 96 + index)), folder / f"{index}.png")
        calibrate(model, folder, max_drop=100, target="tensorrt", method="minmax")
    with closing(open_backend(model, backend, Options(precision, batch=2), gpu.index)) as tested:
        return check(tested, OnnxRuntimeBackend(model), check_frames())
