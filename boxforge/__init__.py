"""Take a trained object detector to production."""

from importlib import import_module
from typing import TYPE_CHECKING

from boxforge.errors import BoxforgeError

if TYPE_CHECKING:
    from boxforge.detections import Detections
    from boxforge.runtime.detector import Detector
    from boxforge.runtime.drawing import draw
    from boxforge.runtime.engine.build import build_engine

__version__ = "0.1.0"
__all__ = ["BoxforgeError", "Detections", "Detector", "build_engine", "draw"]

# Imported on first use, so that `boxforge --help` does not wait for NumPy and OpenCV.
_HOMES = {
    "Detections": "boxforge.detections",
    "Detector": "boxforge.runtime.detector",
    "build_engine": "boxforge.runtime.engine.build",
    "draw": "boxforge.runtime.drawing",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxforge' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
