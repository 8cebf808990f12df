"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from boxforge import spec
from boxforge.recipe import Interpolation, Resize
from boxforge.runtime.options import BackendName

_RUNNING, _THRESHOLDS, _SOURCE = "Running", "Thresholds (default: the model's)", "The source"

Model = Annotated[Path, typer.Argument(help="An exported .onnx or a built .engine.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Backend = Annotated[
    BackendName,
    typer.Option(help="auto takes the first that can run here.", rich_help_panel=_RUNNING),
]
Precision = Annotated[
    Literal["auto", spec.Precision],
    typer.Option(help="auto is fp16 on a GPU and fp32 on a CPU.", rich_help_panel=_RUNNING),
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
Device = Annotated[int, typer.Option(help="Which GPU.", rich_help_panel=_RUNNING)]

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
Names = Annotated[
    Path | None, typer.Option(help="Class names, one on each line.", rich_help_panel=_SOURCE)
]
ResizeRule = Annotated[
    Resize | None,
    typer.Option(
        "--resize",
        metavar="RULE",
        help="Replace the source's: stretch, letterbox, darknet_letterbox or shortest_edge.",
        rich_help_panel=_SOURCE,
    ),
]
InterpolationRule = Annotated[
    Interpolation | None,
    typer.Option(
        "--interpolation",
        metavar="KIND",
        help="Replace the source's: half_pixel, aligned_corners or antialiased.",
        rich_help_panel=_SOURCE,
    ),
]
CheckImages = Annotated[
    Path | None,
    typer.Option("--images", help="Pictures to check the result on. Default: generated ones."),
]
