"""The machine and its packages. Nothing here needs any of them to import."""

import platform
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec

from boxforge import __version__
from boxforge.doctor.finding import Finding, State, attempt
from boxforge.errors import JETSON_RELEASE, install_advice, needs_opencv, on_jetson
from boxforge.kernels import tensorrt

# Wheels that unpack into one folder, and so overwrite one another.
_RIVALS = {
    "OpenCV": [f"opencv{a}-python{b}" for a in ("", "-contrib") for b in ("", "-headless")],
    "ONNX Runtime": ["onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"],
}
_EXTRAS = {
    "export": ("exporting", ["torch", "torchvision", "onnxscript", "transformers"]),
    "openvino": ("the fastest backend on an x86 CPU", ["openvino"]),
    "rcnn": ("selective search", ["scikit-image"]),
}


def installed() -> Iterator[Finding]:
    yield Finding("boxforge", "ok", __version__)
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.platform()}")
    if JETSON_RELEASE.exists():
        yield Finding("Jetson", "ok", JETSON_RELEASE.read_text().splitlines()[0].strip("# "))
    yield attempt("NumPy", lambda: import_module("numpy").__version__)
    yield attempt("OpenCV", _opencv)
    yield attempt("ONNX Runtime", _onnxruntime)
    for topic, names in _RIVALS.items():
        if len(present := list(filter(_version, names))) > 1:
            remedy = f"pip uninstall {' '.join(present)}, then install one of them"
            yield Finding(topic, "FAILED", f"These wheels overwrite one another. Run: {remedy}")
    for extra, (purpose, names) in _EXTRAS.items():
        if all(map(_version, names)):
            yield Finding(extra, "ok", ", ".join(f"{name} {_version(name)}" for name in names))
        else:
            yield Finding(extra, "absent", f"It is needed for {purpose}. {install_advice(extra)}")
    yield _tensorrt()


def _opencv() -> str:
    with needs_opencv():
        import cv2
    readers = {"FFmpeg": cv2.CAP_FFMPEG, "GStreamer": cv2.CAP_GSTREAMER, "V4L2": cv2.CAP_V4L2}
    has = cv2.videoio_registry.hasBackend
    return ", ".join(
        [cv2.__version__, *(f"{'no ' * (not has(api))}{n}" for n, api in readers.items())]
    )


def _onnxruntime() -> str:
    import onnxruntime

    cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return f"{onnxruntime.__version__}, {'CUDA and CPU' if cuda else 'CPU'}"


def _tensorrt() -> Finding:
    if tensorrt.module_name():
        if not find_spec("polygraphy"):
            return Finding(
                "TensorRT", "FAILED", "Building needs Polygraphy: pip install polygraphy"
            )
        return attempt(
            "TensorRT", lambda: f"{tensorrt.version()}, polygraphy {_version('polygraphy')}"
        )
    state: State = "FAILED" if on_jetson() else "absent"
    return Finding("TensorRT", state, f"It is needed for engines. {tensorrt.how_to_install()}")


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
