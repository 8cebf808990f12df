"""The errors that boxforge raises. Each message names the thing, the fault and the next step."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

JETSON_RELEASE = Path("/etc/nv_tegra_release")
INSTALL_JETPACK = "It comes with JetPack. Run: sudo apt install nvidia-jetpack"


class BoxforgeError(Exception):
    """The base of every error that a user can act on."""


class OptionError(BoxforgeError, ValueError):
    """An option is out of range, or does not go with another."""


class PictureError(BoxforgeError, ValueError):
    """A picture cannot be read."""


class TooLargeError(PictureError):
    """A picture has more pixels than the limit."""


class LabelError(BoxforgeError, ValueError):
    """Labels cannot be read, or do not fit their pictures or the model."""


class ModelError(BoxforgeError):
    """A checkpoint, model or engine file cannot be used."""


class UnavailableError(BoxforgeError):
    """A package, driver or device that the request needs is missing."""


class BuildError(BoxforgeError):
    """TensorRT or NVRTC could not compile what it was given."""


class CheckError(BoxforgeError):
    """A converted model does not find the boxes that its source finds."""


class BudgetError(BoxforgeError):
    """INT8 cannot keep the accuracy that was asked for."""


class InferenceError(BoxforgeError):
    """A run failed on the device, or gave values that are not finite."""


def on_jetson() -> bool:
    """A container has the kernel's name but not the file, and a custom kernel only the file."""
    return "tegra" in platform.release() or JETSON_RELEASE.exists()


def install_advice(extra: str) -> str:
    """How to get what an extra holds. A Jetson's driver runs only JetPack's version of CUDA."""
    if on_jetson() and extra == "export":
        return (
            "On a Jetson, PyPI's torch does not match JetPack's CUDA. Export on a workstation, "
            "copy the .onnx model here, and run it on the tensorrt backend."
        )
    if on_jetson() and extra in ("cuda", "tensorrt"):
        extra = "jetson"
    return f"In the boxforge checkout, run: pip install '.[{extra}]'"


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{purpose} needs the package {error.name}, which is not installed. "
            + install_advice(extra)
        ) from error


@contextmanager
def needs_opencv() -> Iterator[None]:
    """It is the one dependency that is not installed everywhere."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "cv2":
            raise
        raise UnavailableError(
            "OpenCV is not installed. On Jetson, boxforge uses JetPack's: create the environment "
            "with --system-site-packages. Elsewhere, run: pip install opencv-python-headless"
        ) from error
