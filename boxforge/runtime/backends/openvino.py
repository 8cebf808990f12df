"""OpenVINO on the CPU. It runs a model's layers, and ONNX Runtime runs the rest in FP32."""

from collections.abc import Callable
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
from boxforge.runtime.backends.openvino_stage import (
    Arrays,
    FixedShapeStage,
    SpecialisingStage,
    Stage,
)
from boxforge.runtime.backends.tuned import FP32_NETWORK, stages_for_openvino
from boxforge.runtime.options import Options
from boxforge.spec import ALL_THRESHOLDS, VALID_SIZE, output_layout

_OUTPUTS = list(output_layout(0))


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
        self.dense = int8 and library.has_amx()
        self.takes_bytes = spec.recipe.is_8_bit
        threads = options.threads or default_threads()
        self._stages: list[Callable[[Arrays], Arrays]] = []
        fixed = canvas or spec.recipe.only_canvas
        for role, graph in stages_for_openvino(model, int8, fixed, self.dense):
            if role == "rest":
                self._stages.append(_OnnxRuntimeStage(graph, threads, model.path))
            elif role == "pooling":
                self._stages.append(Stage(graph, threads, bf16=False))
            elif role == FP32_NETWORK and bf16:
                raise ModelError(
                    "The model computes sizes or indices in floating point, which BF16 would "
                    "round. Use precision fp32."
                )
            elif self.dense:
                self._stages.append(FixedShapeStage(graph, threads, bf16))
            else:  # only the first network sees the same shapes again and again
                kind = Stage if self._stages else SpecialisingStage
                self._stages.append(kind(graph, threads, bf16))

    def settle(self) -> None:
        """Wait for any compilation in the background."""
        for stage in self._stages:
            if isinstance(stage, SpecialisingStage):
                stage.wait()

    def infer(self) -> Outputs:
        try:
            runs = [self._run(index) for index in range(len(self.feeds[VALID_SIZE]))]
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InferenceError(f"The openvino backend failed: {error}") from error
        return Outputs._make(map(np.concatenate, zip(*runs, strict=True)) if runs[1:] else runs[0])

    def close(self) -> None:
        super().close()
        self.settle()
        self._stages = []

    def _run(self, index: int) -> list[NDArray[Any]]:
        values = {
            name: array if name in ALL_THRESHOLDS else array[index : index + 1]
            for name, array in self.feeds.items()
        }
        for stage in self._stages:
            values.update(stage(values))
        return [values[name] for name in _OUTPUTS]


class _OnnxRuntimeStage:
    def __init__(self, graph: bytes, threads: int, path: Path) -> None:
        # Threads that spin after a run would take the cores from OpenVINO's.
        self._session = open_session(graph, threads=threads, spin=False, origin=path)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, values: Arrays) -> Arrays:
        results = self._session.run(self._outputs, {name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))
