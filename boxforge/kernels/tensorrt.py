"""Find TensorRT: the mainline package, or else TensorRT-RTX, which has the same Python API."""

import functools
import logging
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from boxforge.errors import INSTALL_JETPACK, UnavailableError, install_advice, on_jetson

log = logging.getLogger(__name__)

MAINLINE, RTX = "tensorrt", "tensorrt_rtx"
_SUPPORTED = {MAINLINE: ((10, 3), (12, 0)), RTX: ((1, 7), (2, 0))}  # from, and up to


def module_name() -> str | None:
    return next((name for name in _SUPPORTED if find_spec(name)), None)


@functools.cache
def load() -> Any:
    name = module_name()
    if name is None:
        raise UnavailableError(f"TensorRT is not installed. {how_to_install()}")
    try:
        module = import_module(name)
    except ImportError as error:
        raise UnavailableError(f"{name} is installed but does not import: {error}") from error
    require_supported(name, module.__version__)
    return module


def how_to_install() -> str:
    if not on_jetson():
        return f"{install_advice('tensorrt')} (or '.[rtx]' for TensorRT-RTX)"
    return f"{INSTALL_JETPACK}\nA virtual environment must be made with --system-site-packages."


@functools.cache
def register_standard_plugins() -> None:
    """The parser turns some operators, such as RoiAlign, into NVIDIA's own plugins.

    An engine that has one loads only after this call. The lean runtime has none of them.
    """
    if register := getattr(load(), "init_libnvinfer_plugins", None):
        register(logger(), "")


def require_supported(name: str, version: str) -> None:
    oldest, beyond = _SUPPORTED[name]
    if not oldest <= _release(version) < beyond:
        raise UnavailableError(
            f"{name} {version} is not supported. boxforge needs {oldest[0]}.{oldest[1]} "
            f"to {beyond[0] - 1}.x; on Jetson, that is JetPack 6.1 or later."
        )


def parses_fused_norms() -> bool:
    """Whether its parser takes LayerNormalization into a strongly typed network."""
    return module_name() == RTX or _release(load().__version__) >= (10, 6)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first logger of a process, so there is one. It remembers errors."""
    trt = load()

    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=20)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()


def recent_errors() -> str:
    """What TensorRT has reported since the last call, each on a line of its own."""
    errors = logger().errors
    return "".join(f"\n{errors.popleft()}" for _ in range(len(errors)))


def version() -> str:
    """Such as "tensorrt 10.3.0". An engine loads only in the version that built it."""
    return f"{module_name()} {load().__version__}"
