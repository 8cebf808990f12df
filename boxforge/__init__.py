"""Take a trained object detector to production."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from boxforge import offline_cores
from boxforge.errors import BoxforgeError, needs_opencv

if TYPE_CHECKING:
    from boxforge.detections import Detections
    from boxforge.runtime.detector import Detector
    from boxforge.runtime.drawing import draw
    from boxforge.runtime.engine.build import build_engine
    from boxforge.runtime.raw import export_raw

# ONNX Runtime reports its use to Microsoft unless this is set when it loads. The thread that does
# so also hangs a forked child at its exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
offline_cores.hide_from_onnxruntime()

__version__ = "0.1.0"
__all__ = ["BoxforgeError", "Detections", "Detector", "build_engine", "draw", "export_raw"]

# Imported on first use, so that `boxforge --help` does not wait for NumPy and OpenCV.
_HOMES = {
    "Detections": "boxforge.detections",
    "Detector": "boxforge.runtime.detector",
    "build_engine": "boxforge.runtime.engine.build",
    "draw": "boxforge.runtime.drawing",
    "export_raw": "boxforge.runtime.raw",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxforge' has no attribute {name!r}")
    with needs_opencv():
        return getattr(import_module(_HOMES[name]), name)
