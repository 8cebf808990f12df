"""Choose the backend and the precision on a CPU.

OpenVINO and BF16 are taken only for a model that passes the check in them, on this CPU. The check
runs when a model is first opened, and its result is cached.
"""

import logging
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from boxforge.errors import BoxforgeError, ModelError, OptionError, UnavailableError
from boxforge.runtime.backends import openvino_library
from boxforge.runtime.backends.base import Backend
from boxforge.runtime.backends.cpu_cache import ModelBytes, cached
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend, SessionBackend, open_session
from boxforge.runtime.backends.openvino import OpenVinoBackend
from boxforge.runtime.options import BackendName, Options

log = logging.getLogger(__name__)


def open_on_cpu(path: Path, name: BackendName, options: Options) -> Backend:
    if name == "onnxruntime" and options.precision == "bf16":
        raise OptionError("Precision bf16 is for the openvino backend, not for onnxruntime.")
    if name == "openvino" or options.precision == "bf16":
        return _openvino_by_name(ModelBytes.read(path), options)
    if name == "auto" and _openvino_is_usable():
        model = ModelBytes.read(path)
        bf16 = _takes_bf16(model, options)
        try:
            if bf16 or not (fault := _fault(model, False, options)):
                return OpenVinoBackend(model, options, bf16)
        except ModelError as error:  # if the file is at fault, ONNX Runtime says so too
            fault = str(error)
        backend = OnnxRuntimeBackend(path, options)
        log.info("OpenVINO is not used for this model. %s", fault)
        return backend
    return OnnxRuntimeBackend(path, options)


def _openvino_is_usable() -> bool:
    if not find_spec("openvino"):
        return False
    try:
        openvino_library.core()
    except UnavailableError as error:
        log.warning("%s Using ONNX Runtime instead.", error)
        return False
    return True


def _openvino_by_name(model: ModelBytes, options: Options) -> Backend:
    if options.precision == "bf16" and not openvino_library.has_native_bf16():
        raise UnavailableError(
            f"Precision bf16 needs a CPU with BF16 instructions, and {openvino_library.cpu_name()} "
            "has none. Use precision fp32 or int8."
        )
    by_name = options.precision == "bf16"
    if not by_name and _takes_bf16(model, options):
        return OpenVinoBackend(model, options, bf16=True)
    backend = OpenVinoBackend(model, options, bf16=by_name)
    if fault := _fault(model, by_name, options):
        log.warning("%s", fault)
    return backend


def _takes_bf16(model: ModelBytes, options: Options) -> bool:
    if options.precision in ("fp32", "int8") or not openvino_library.has_native_bf16():
        return False
    return not _fault(model, True, options)


def _fault(model: ModelBytes, bf16: bool, options: Options) -> str:
    """Why the model fails the check on OpenVINO, or an empty string if it passes."""

    def make() -> dict[str, bytes]:
        from boxforge.runtime.check import check, check_frames

        threads = options.threads or 0
        try:
            session = open_session(model.content, spin=False, threads=threads, origin=model.path)
            reference = SessionBackend(session, model.spec, canvas=None, batch=1)
            reference.name = "onnxruntime"
            with closing(OpenVinoBackend(model, Options(threads=options.threads), bf16)) as tested:
                check(tested, reference, check_frames())
        except BoxforgeError as error:
            return {"fault": str(error).encode()}
        return {"fault": b""}

    return cached(make, "check", model.digest, bf16, openvino_library.cpu_name())["fault"].decode()
