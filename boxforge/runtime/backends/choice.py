"""The table of backends, and the choice among them."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from boxforge.errors import OptionError, UnavailableError
from boxforge.kernels import cuda, tensorrt
from boxforge.recipe import require_choice
from boxforge.runtime.backends.base import Backend
from boxforge.runtime.model_file import is_engine
from boxforge.runtime.options import BackendName, DeviceName, Options

log = logging.getLogger(__name__)

_NEEDS_GPU = "needs an NVIDIA GPU, with TensorRT, torch or onnxruntime-gpu."


def open_backend(path: Path, name: BackendName, options: Options, device: DeviceName) -> Backend:
    require_choice("backend", name, BackendName)
    if device == "cpu":
        if is_engine(path) or name in ("tensorrt", "torch"):
            raise OptionError(
                "The CPU runs an .onnx model, on the openvino or onnxruntime backend."
            )
        return (
            _simulation(path, options, 0)
            if name == "simulation"
            else _on_cpu(path, options, 0, name)
        )
    if not isinstance(device, int):
        raise OptionError(f"device is a GPU's number or 'cpu', not {device!r}.")
    if is_engine(path):
        if name not in ("auto", "tensorrt"):
            raise OptionError(f"An engine runs only on tensorrt. Give {name} the .onnx model.")
        name = "tensorrt"
    return _OPENERS[_best_present(options) if name == "auto" else name](path, options, device)


def torch_sees_gpu() -> bool:
    if not find_spec("torch"):
        return False
    from boxforge.runtime.backends.torch import sees_gpu

    return sees_gpu()


def _best_present(options: Options) -> BackendName:
    """`auto` stands for the rest: onnxruntime-gpu, or else the best that the CPU has."""
    if options.precision == "bf16":
        return "openvino"
    if not cuda.has_gpu():
        return "auto"
    if tensorrt.module_name():
        return "tensorrt"
    if options.precision == "int8":
        log.warning("On a GPU, INT8 needs TensorRT, which is not installed.")
        return "auto"
    if torch_sees_gpu():
        return "torch"
    from boxforge.runtime.backends.onnxruntime import has_cuda

    if not has_cuda():
        log.warning(
            "There is a GPU, but nothing to use it with. `boxforge doctor` says what to add."
        )
    return "auto"


def _tensorrt(path: Path, options: Options, device: int) -> Backend:
    from boxforge.runtime.engine.build import open_engine

    return open_engine(path, options, device)


def _torch(path: Path, options: Options, device: int) -> Backend:
    if options.precision == "int8":
        raise UnavailableError(
            "The torch backend has no INT8. Use tensorrt, or onnxruntime on the CPU."
        )
    gpu = cuda.open_device(device)
    from boxforge.runtime.backends.torch import open_on_torch

    return open_on_torch(path, options, gpu)


def _onnxruntime_gpu_or_cpu(
    path: Path, options: Options, device: int, name: BackendName
) -> Backend:
    from boxforge.runtime.backends.onnxruntime import has_cuda

    if has_cuda() and options.precision not in ("int8", "bf16"):
        from boxforge.runtime.backends.onnxruntime_cuda import CudaBackend

        try:
            return CudaBackend(path, options, device)
        except UnavailableError as error:
            if device or options.precision == "fp16":
                raise
            log.warning("%s Running on the CPU.", error)
    return _on_cpu(path, options, device, name)


def _on_cpu(path: Path, options: Options, device: int, name: BackendName) -> Backend:
    from boxforge.runtime.backends.cpu_choice import open_on_cpu

    if device and name == "openvino":
        raise OptionError(f"The openvino backend runs on the CPU, not on GPU {device}.")
    if device:
        raise UnavailableError(f"Device {device} {_NEEDS_GPU}")
    if options.precision == "fp16":
        raise UnavailableError(f"Precision fp16 {_NEEDS_GPU} A CPU runs fp32, bf16 and int8.")
    return open_on_cpu(path, name, options)


def _simulation(path: Path, options: Options, device: int) -> Backend:
    from boxforge.runtime.backends.simulation import SimulationBackend

    return SimulationBackend(path, options)


_OPENERS: dict[str, Callable[[Path, Options, int], Backend]] = {
    "tensorrt": _tensorrt,
    "torch": _torch,
    "openvino": partial(_on_cpu, name="openvino"),
    "onnxruntime": partial(_onnxruntime_gpu_or_cpu, name="onnxruntime"),
    "auto": partial(_onnxruntime_gpu_or_cpu, name="auto"),
    "simulation": _simulation,
}
