"""OpenVINO on the CPU. It runs a model's layers, and ONNX Runtime runs the rest in FP32."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxforge.errors import InferenceError, ModelError
from boxforge.runtime.backends import openvino_library as library
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.cpu_cache import ModelBytes
from boxforge.runtime.backends.host import HostBackend
from boxforge.runtime.backends.onnxruntime import default_threads, open_session
from boxforge.runtime.backends.tuned import stages_for_openvino
from boxforge.runtime.options import Options
from boxforge.spec import ALL_THRESHOLDS, VALID_SIZE, output_layout

Arrays = Mapping[str, NDArray[Any]]

_OUTPUTS = list(output_layout(0))
_KEPT_SHAPES = 16


class OpenVinoBackend(HostBackend):
    """`bf16` settles a precision that `options` leave open. A batch runs one image at a time."""

    name = "openvino"

    def __init__(self, model: ModelBytes, options: Options, bf16: bool) -> None:
        spec = model.spec
        canvas = options.size and spec.recipe.canvas(options.size)
        super().__init__(spec, canvas, spec.require_batch(options.batch or 1))
        int8 = options.precision == "int8"
        self.precision = "int8" if int8 else "bf16" if bf16 else "fp32"
        # On a CPU with AMX, OpenVINO crashes on an INT8 model that has any free dimension.
        self.dense = by_shape = int8 and library.has_amx()
        self.takes_bytes = spec.recipe.is_8_bit
        threads = options.threads or default_threads()
        self._stages: list[Callable[[Arrays], Arrays]] = []
        fixed = canvas or spec.recipe.only_canvas
        for role, graph in stages_for_openvino(model, int8, fixed, self.dense):
            if role == "rest":
                self._stages.append(_OnnxRuntimeStage(graph, threads, model.path))
            else:
                network = role == "network"
                stage = _OpenVinoStage(graph, threads, bf16 and network, by_shape and network)
                self._stages.append(stage)

    def infer(self) -> Outputs:
        try:
            runs = [self._run(index) for index in range(len(self.feeds[VALID_SIZE]))]
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InferenceError(f"The openvino backend failed: {error}") from error
        return Outputs._make(map(np.concatenate, zip(*runs, strict=True)) if runs[1:] else runs[0])

    def close(self) -> None:
        super().close()
        self._stages = []

    def _run(self, index: int) -> list[NDArray[Any]]:
        values = {
            name: array if name in ALL_THRESHOLDS else array[index : index + 1]
            for name, array in self.feeds.items()
        }
        for stage in self._stages:
            values.update(stage(values))
        return [values[name] for name in _OUTPUTS]


class _OpenVinoStage:
    """Compiled once with free sizes, or with `by_shape` once for each shape of its inputs."""

    def __init__(self, graph: bytes, threads: int, bf16: bool, by_shape: bool) -> None:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # it would pin the application's own thread too
        }
        try:
            model = library.core().read_model(graph)
            self._request = None if by_shape else _compile(model, settings)
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot run this model. Use the onnxruntime backend.\n{error}"
            ) from error
        self._inputs = [port.any_name for port in model.inputs]
        self._outputs = [port.any_name for port in model.outputs]
        if by_shape:
            self._request_for = functools.lru_cache(_KEPT_SHAPES)(
                functools.partial(_compile, model, settings)
            )

    def __call__(self, values: Arrays) -> Arrays:
        # ONNX Runtime gives int64 as C's long long, a dtype that OpenVINO does not recognise.
        arrays = [values[name].view(values[name].dtype.str) for name in self._inputs]
        request = self._request or self._request_for(*(array.shape for array in arrays))
        results = request.infer(arrays, share_inputs=True, share_outputs=True)
        return dict(zip(self._outputs, results.values(), strict=True))


def _compile(model: Any, settings: Mapping[str, object], *shapes: tuple[int, ...]) -> Any:
    if shapes:
        model = model.clone()
        model.reshape(dict(enumerate(map(list, shapes))))
    return library.core().compile_model(model, "CPU", settings).create_infer_request()


class _OnnxRuntimeStage:
    def __init__(self, graph: bytes, threads: int, path: Path) -> None:
        # Threads that spin after a run would take the cores from OpenVINO's.
        self._session = open_session(graph, threads=threads, spin=False, origin=path)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, values: Arrays) -> Arrays:
        results = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))
