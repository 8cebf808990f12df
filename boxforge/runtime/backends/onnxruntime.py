"""The model file as it is, on ONNX Runtime: the default without a GPU, and the reference."""

import os
from pathlib import Path
from typing import Any

import onnxruntime

from boxforge.errors import InferenceError
from boxforge.recipe import Size
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.host import HostBackend
from boxforge.runtime.model_file import unreadable_model
from boxforge.spec import Spec


class OnnxRuntimeBackend(HostBackend):
    name = "onnxruntime"

    def __init__(self, path: Path, size: Size | None = None, batch: int = 1) -> None:
        self._session = open_session(path)
        spec = Spec.from_metadata(self._session.get_modelmeta().custom_metadata_map, path)
        super().__init__(spec, size and spec.recipe.canvas(size), spec.require_batch(batch))

    def infer(self) -> Outputs:
        try:
            return Outputs(*self._session.run(None, self.feeds))
        except Exception as error:
            raise InferenceError(f"ONNX Runtime failed: {error}") from error

    def close(self) -> None:
        super().close()
        self._session = None


def open_session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no common base class
        raise unreadable_model(path, error) from error
