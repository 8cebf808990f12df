"""ONNX Runtime on the CPU: the backend of the base install, and the reference."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import onnxruntime

from boxforge.errors import InferenceError
from boxforge.recipe import Size
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.cpu_cache import ModelBytes
from boxforge.runtime.backends.host import HostBackend
from boxforge.runtime.backends.tuned import graph_for_onnxruntime
from boxforge.runtime.model_file import unreadable_model
from boxforge.runtime.options import Options
from boxforge.spec import Spec

if TYPE_CHECKING:
    import onnx_ir as ir

CUDA = "CUDAExecutionProvider"
_DISABLED = "optimization.disable_specified_optimizers"


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


class SessionBackend(HostBackend):
    def __init__(self, session: Any, spec: Spec, canvas: Size | None, batch: int) -> None:
        super().__init__(spec, canvas, batch)
        self._session, self._inputs = session, [each.name for each in session.get_inputs()]

    def infer(self) -> Outputs:
        try:
            return Outputs(*self._run())
        except Exception as error:
            raise InferenceError(f"ONNX Runtime failed: {error}") from error

    def _run(self) -> Any:
        return self._session.run(None, {name: self.feeds[name] for name in self._inputs})

    def close(self) -> None:
        super().close()
        self._session = None


class OnnxRuntimeBackend(SessionBackend):
    """Without `options` it is the reference, which runs the file exactly as it is."""

    name = "onnxruntime"

    def __init__(self, path: Path, options: Options | None = None) -> None:
        model = ModelBytes.read(path)
        spec, content = model.spec, model.content
        canvas, batch, threads, sides = None, 1, 0, {}
        if options:
            canvas = options.size and spec.recipe.canvas(options.size)
            batch, threads = spec.require_batch(options.batch or 1), options.threads or 0
            self.precision = options.precision or "fp32"
            content = graph_for_onnxruntime(model, self.precision == "int8")
            # What is known now need not be worked out again for each frame.
            sides = {"batch": 1} if batch == 1 else {}
            if fixed := canvas or spec.recipe.only_canvas:
                sides |= fixed._asdict()
        session = open_session(content, threads=threads, sides=sides, origin=path)
        super().__init__(session, spec, canvas, batch)


def open_session(
    model: "bytes | str | ir.Model",
    *,
    simulate: bool = False,
    spin: bool = True,
    threads: int = 0,
    sides: Mapping[str, int] | None = None,
    provider: object = "CPUExecutionProvider",
    origin: object = "The lowered graph",
    disabled: tuple[str, ...] = (),
) -> Any:
    """`simulate` runs Q/DQ as written, in float. Without `spin`, idle threads sleep."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 4  # its errors reach us as exceptions
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    # It would round before a float layer's pooling, where it has no fast kernel for bytes.
    options.add_session_config_entry(_DISABLED, ";".join(["QDQPropagationTransformer", *disabled]))
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, side in (sides or {}).items():
        options.add_free_dimension_override_by_name(name, side)
    if not isinstance(model, bytes | str):
        import onnx_ir

        model = onnx_ir.to_proto(model).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, [provider])
    except Exception as error:  # its exceptions have no common base class
        raise unreadable_model(origin, error) from error
    session.disable_fallback()
    session._model_bytes = None  # kept only for that fallback, and as large as the weights
    return session


def default_threads() -> int:
    """Left alone, ONNX Runtime takes every core of the machine, even those that are not ours."""
    ours = cv2.getNumberOfCPUs()  # it heeds affinity and a container's quota
    return ours if ours < (os.cpu_count() or 1) else 0
