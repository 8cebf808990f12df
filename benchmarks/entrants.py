"""Who runs on the CPU for each model, and which of them are compared, against what target."""

from typing import NamedTuple

from benchmarks.contest import Entrant
from benchmarks.material import DARKNETS, RCNNS
from tests.oracles import opencv4

MODELS = ["yolov5n", "YOLO11n", "YOLOv8s", *DARKNETS, "Fast YOLO", *RCNNS]
SQUARE = dict.fromkeys(MODELS[:3], (640, 640))  # the other models' peers use our own input size
DEFAULTS, INT8, FP32 = "Each tool at its defaults", "INT8", "FP32 against FP32"


class Comparison(NamedTuple):
    table: str
    ours: str
    peers: list[str]
    """The fastest of these counts."""
    target: float | None = None
    same_size_target: float | None = None


def ours(model, material):
    variants = {
        "boxforge": {},
        "boxforge, FP32": {"precision": "fp32"},
        "boxforge, ONNX Runtime": {"backend": "onnxruntime"},
    }
    if model not in DARKNETS:  # they are no faster in INT8
        variants["boxforge, INT8"] = {"model": material.calibrated(model), "precision": "int8"}
    for name, options in variants.items():
        options = {"model": material.model(model), "device": "cpu"} | options
        yield Entrant(name, "ours:boxforge", options)
        if model in SQUARE and "ONNX Runtime" not in name:
            yield Entrant(f"{name}, square", "ours:boxforge", options | {"size": SQUARE[model]})


def peers(model, material, checkout):
    """The first is the one whose boxes ours must agree with."""
    source, runtimes = material.source(model), ["ONNX Runtime", "OpenVINO", "OpenVINO, FP32"]
    if model == "yolov5n":
        shared = {"weights": source, "work": material.model(model).parent}
        for name in [
            "ONNX Runtime",
            "torch",
            *runtimes[1:],
            "OpenVINO, INT8",
            "ONNX Runtime, INT8",
        ]:
            images = material.calibration[:8] if "INT8" in name else ()
            options = shared | {"runtime": name.removesuffix(", INT8"), "calibration": images}
            yield Entrant(name, "classic:yolov5", options, checkout)
    elif model in SQUARE:
        forms = {
            "ONNX Runtime": {"form": "onnx"},
            "torch": {},
            "OpenVINO": {"form": "openvino"},
            "OpenVINO, FP32": {"form": "openvino", "held_to_fp32": True},
            "OpenVINO, INT8": {"form": "openvino", "data": material.dataset()},
            "ONNX Runtime, INT8": {"form": "onnx", "data": material.dataset()},
        }
        for name, options in forms.items():
            yield Entrant(name, "ultralytics:ultralytics", {"checkpoint": source, **options})
    elif model in DARKNETS:
        options = {"weights": source, "size": (320, 320)}
        yield Entrant("OpenCV DNN", "opencv:darknet", options, str(opencv4.FOLDER))
        for name in runtimes[1:]:
            options = {"weights": source, "runtime": name, "work": material.model(model).parent}
            yield Entrant(name, "plain:darknet", options)
    else:
        opener = "plain:stock_faster_rcnn" if model in RCNNS else "plain:fast_yolo"
        shared = {"checkpoint": source} | ({"arch": RCNNS[model]} if model in RCNNS else {})
        for name in runtimes:
            yield Entrant(name, opener, shared | {"runtime": name})


def comparisons(model):
    defaults = ["torch", "ONNX Runtime", "OpenCV DNN", "OpenVINO"]
    if model in SQUARE:
        targets = (1.45, 1.2) if model == "YOLOv8s" else (2, 1.2)
        yield Comparison(DEFAULTS, "boxforge", defaults, *targets)
    elif model in DARKNETS:
        yield Comparison(DEFAULTS, "boxforge", ["OpenCV DNN"], 4)
        yield Comparison(DEFAULTS, "boxforge", ["OpenVINO"], 1)
    elif model in RCNNS:
        yield Comparison(DEFAULTS, "boxforge", ["ONNX Runtime"], 2)
        yield Comparison(DEFAULTS, "boxforge", ["OpenVINO"])
    else:
        yield Comparison(DEFAULTS, "boxforge", defaults)
    yield Comparison(INT8, "boxforge, INT8", defaults, 2)
    yield Comparison(INT8, "boxforge, INT8", ["OpenVINO, INT8", "ONNX Runtime, INT8"], 1.4)
    for name in ("boxforge, FP32", "boxforge, ONNX Runtime"):
        yield Comparison(FP32, name, [*defaults[:-1], "OpenVINO, FP32"])
