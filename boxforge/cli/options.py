"""Options that several commands share."""

import ast
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from boxforge import spec
from boxforge.errors import OptionError
from boxforge.recipe import Channels, Interpolation, Resize
from boxforge.runtime.options import BackendName

_RUNNING, _THRESHOLDS, _SOURCE = "Running", "Thresholds (default: the model's)", "The source"
_RECIPE = "Preprocessing (default: the source's)"

Model = Annotated[Path, typer.Argument(help="An exported .onnx or a built .engine.")]
Labels = Annotated[
    Path | None,
    typer.Option(help="COCO JSON, a data.yaml, or a folder of VOC XML or YOLO text files."),
]
Rename = Annotated[
    list[str] | None, typer.Option(metavar="LABEL=MODEL", help="Match two class names that differ.")
]
MaxDrop = Annotated[float, typer.Option(metavar="POINTS", help="The most AP that INT8 may lose.")]
KnownAp = Annotated[
    float | None,
    typer.Option(
        metavar="POINTS", help="The model's own AP, which scales the estimated loss. Default: 40."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Backend = Annotated[
    BackendName,
    typer.Option(
        metavar="NAME",
        help="auto takes the first of tensorrt, torch, openvino and onnxruntime that can run here. "
        "simulation runs TensorRT's graph on the CPU, to measure its accuracy.",
        rich_help_panel=_RUNNING,
    ),
]
Precision = Annotated[
    Literal["auto", spec.Precision],
    typer.Option(
        help="auto is fp16 on a GPU; bf16 on openvino, if the CPU has it and the model passes "
        "the check in it; and otherwise fp32. int8 needs a calibrated model.",
        rich_help_panel=_RUNNING,
    ),
]
Canvas = Annotated[
    str | None,
    typer.Option(
        "--size",
        metavar="N|HxW",
        help="Fix the canvas. Otherwise a GPU uses the model's size, and a CPU pads less.",
        rich_help_panel=_RUNNING,
    ),
]
Batch = Annotated[int | None, typer.Option(help="Pictures in one run.", rich_help_panel=_RUNNING)]
Device = Annotated[
    Any,
    typer.Option(
        parser=lambda text: text if text == "cpu" else int(text),
        metavar="N|cpu",
        help="Which GPU, or the CPU.",
        rich_help_panel=_RUNNING,
    ),
]

Score = Annotated[
    float | None,
    typer.Option(help="Keep boxes that score above this.", rich_help_panel=_THRESHOLDS),
]
Iou = Annotated[
    float | None,
    typer.Option(
        help="Suppress overlaps above this; 1 turns NMS off.", rich_help_panel=_THRESHOLDS
    ),
]
MaxDetections = Annotated[
    int | None, typer.Option(help="The most boxes for a picture.", rich_help_panel=_THRESHOLDS)
]
Agnostic = Annotated[
    bool | None,
    typer.Option(
        "--agnostic/--per-class", help="Suppress across classes.", rich_help_panel=_THRESHOLDS
    ),
]
BestClassOnly = Annotated[
    bool | None,
    typer.Option(
        "--best-class-only/--every-class",
        help="Whether a box may carry several labels.",
        rich_help_panel=_THRESHOLDS,
    ),
]

Cfg = Annotated[
    Path | None,
    typer.Option(help="Darknet's cfg, if not beside the weights.", rich_help_panel=_SOURCE),
]
Arch = Annotated[
    spec.Architecture | None,
    typer.Option(
        metavar="NAME",
        help="The network of a state dict or, with no source, of random weights: "
        f"{', '.join(get_args(spec.Architecture))}.",
        rich_help_panel=_SOURCE,
    ),
]
Entry = Annotated[
    str | None,
    typer.Option(
        help="Which of a checkpoint's sets of weights. Default: the EMA.", rich_help_panel=_SOURCE
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--settings",
        "--set",
        metavar="NAME=VALUE",
        help="What a Faster R-CNN's state dict does not hold, such as min_size=600. Repeat it.",
        rich_help_panel=_SOURCE,
    ),
]
NmsFree = Annotated[
    bool,
    typer.Option("--nms-free", help="Take YOLO26's one-to-one head.", rich_help_panel=_SOURCE),
]
Layout = Annotated[
    str | None,
    typer.Option(
        help="What the outputs of your own ONNX file mean: yolov5, yolov8, end-to-end, or words "
        "such as 'cxcywh objectness classes'.",
        rich_help_panel=_SOURCE,
    ),
]
ChannelOrder = Annotated[
    Channels | None, typer.Option(help="The order that the network takes.", rich_help_panel=_RECIPE)
]
Mean = Annotated[
    tuple[float, float, float] | None,
    typer.Option(
        metavar="A B C", help="Subtracted from pixels in 0..255.", rich_help_panel=_RECIPE
    ),
]
Std = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="A B C", help="Divides them; 255 gives 0..1.", rich_help_panel=_RECIPE),
]
Fill = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="A B C", help="The padding's pixel value.", rich_help_panel=_RECIPE),
]
Names = Annotated[
    Path | None, typer.Option(help="Class names, one on each line.", rich_help_panel=_SOURCE)
]
ResizeRule = Annotated[
    Resize | None,
    typer.Option(
        "--resize",
        metavar="RULE",
        help="stretch, letterbox, darknet_letterbox, shortest_edge or torchvision.",
        rich_help_panel=_RECIPE,
    ),
]
InterpolationRule = Annotated[
    Interpolation | None,
    typer.Option(
        "--interpolation",
        metavar="KIND",
        help="half_pixel (OpenCV), aligned_corners (Darknet), antialiased (Pillow) or "
        "unrounded (torch).",
        rich_help_panel=_RECIPE,
    ),
]
CheckImages = Annotated[
    Path | None,
    typer.Option("--images", help="Pictures to check the result on. Default: generated ones."),
]


def renamed(pairs: list[str] | None) -> dict[str, str]:
    return _split(pairs, "--rename takes LABEL=MODEL, such as lorry=truck.")


def parsed_settings(pairs: list[str] | None) -> dict[str, Any]:
    usage = "--set takes NAME=VALUE with a number or a list, such as image_mean=[0.5,0.5,0.5]."
    try:
        return {name.strip(): ast.literal_eval(text) for name, text in _split(pairs, usage).items()}
    except (SyntaxError, ValueError, TypeError) as error:
        raise OptionError(usage) from error


def _split(pairs: list[str] | None, usage: str) -> dict[str, str]:
    if not all("=" in pair for pair in pairs or ()):
        raise OptionError(usage)
    return dict(pair.split("=", 1) for pair in pairs or ())
