"""The table of backends, and the choice among them."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from boxforge.errors import OptionError, UnavailableError
from boxforge.kernels import cuda, tensorrt
from boxforge.recipe import require_choice
from boxforge.runtime.backends.base import Backend
from boxforge.runtime.model_file import is_engine
from boxforge.runtime.options import BackendName, Options

log = logging.getLogger(__name__)


def open_backend(path: Path, name: BackendName, options: Options, device: int) -> Backend:
    require_choice("backend", name, BackendName)
    if not isinstance(device, int):
        raise OptionError(
            f"device is a GPU's number, not {device!r}. For the CPU, use backend='onnxruntime'."
        )
    if is_engine(path):
        if name not in ("auto", "tensorrt"):
            raise OptionError(f"An engine runs only on tensorrt. Give {name} the .onnx model.")
        name = "tensorrt"
    return _OPENERS[_best_present(options) if name == "auto" else name](path, options, device)


def _best_present(options: Options) -> str:
    if not cuda.has_gpu():
        return "onnxruntime"
    if tensorrt.module_name():
        return "tensorrt"
    if options.precision == "int8":
        log.warning("On a GPU, INT8 needs TensorRT, which is not installed.")
        return "onnxruntime"
    if find_spec("torch"):
        from boxforge.runtime.backends.torch import sees_gpu

        if sees_gpu():
            return "torch"
    log.warning("There is a GPU, but neither TensorRT nor a CUDA build of torch to use it with.")
    return "onnxruntime"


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


def _onnxruntime(path: Path, options: Options, device: int) -> Backend:
    from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend

    if options.precision == "fp16" or device:
        wanted = f"Device {device}" if device else f"Precision {options.precision}"
        raise UnavailableError(
            f"{wanted} needs an NVIDIA GPU with the tensorrt or torch backend. "
            "The onnxruntime backend runs fp32 and int8 on the CPU."
        )
    return OnnxRuntimeBackend(path, options.size, options.batch or 1, options.precision == "int8")


def _simulation(path: Path, options: Options, device: int) -> Backend:
    from boxforge.runtime.backends.simulation import SimulationBackend

    return SimulationBackend(path, options)


_OPENERS: dict[str, Callable[[Path, Options, int], Backend]] = {
    "tensorrt": _tensorrt,
    "torch": _torch,
    "onnxruntime": _onnxruntime,
    "simulation": _simulation,
}
