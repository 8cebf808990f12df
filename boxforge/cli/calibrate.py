from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from boxforge.cli import options
from boxforge.cli.evaluate import comparison_facts
from boxforge.cli.output import print_facts, print_json, print_table, speed_ratio
from boxforge.spec import Pattern, RangeMethod

if TYPE_CHECKING:
    from boxforge.calib import Calibrated

_TITLES = {"tensorrt": "On TensorRT (its graph, simulated)", "cpu": "On the CPU"}


def calibrate(
    model: Annotated[Path, typer.Argument(help="An exported .onnx.")],
    images: Annotated[
        Path | None,
        typer.Option(help="100 or more pictures like those it will see, or a video."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the model itself.")
    ] = None,
    labels: options.Labels = None,
    rename: options.Rename = None,
    max_drop: options.MaxDrop = 0.5,
    ap: options.KnownAp = None,
    target: Annotated[
        Pattern | None, typer.Option(help="Plan for this alone. Default: both.")
    ] = None,
    method: Annotated[
        Literal["auto", RangeMethod],
        typer.Option(help="How ranges are chosen. auto measures each."),
    ] = "auto",
    size: options.Canvas = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save a plot of the layers, and the worst pictures."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Add an INT8 plan that keeps the model's accuracy. It needs no GPU, torch or labels."""
    from boxforge import calib

    result = calib.calibrate(
        model,
        images,
        output,
        labels=labels,
        rename=options.renamed(rename),
        max_drop=max_drop,
        ap=ap,
        target=target,
        method=method,
        size=size,
        report=report,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        print_calibration(f"Wrote {result.path}. Run it with --precision int8.", result)


def print_calibration(title: str, result: "Calibrated") -> None:
    known = "measured on the labels" if result.labelled else "assumed unless given with --ap"
    verdict = f"{result.verdict}, for a budget of {result.max_drop:g} points"
    print_facts(
        title,
        {
            "verdict": verdict + ": more pictures would tell" * (result.verdict == "inconclusive"),
            "pictures": f"{result.searched} searched, "
            f"{result.held_out} held out for the verdict, {result.skipped} skipped",
            "FP32 AP": f"{result.ap:.1f} points, {known}",
        }
        | ({"this CPU": speed_ratio(*astuple(result.speed))} if result.speed else {}),
    )
    for pattern, found in result.patterns.items():
        rows = [
            (index, "x".join(map(str, layer.shape)), f"{layer.share:.1%}", layer.reason)
            for index, layer in enumerate(found.layers)
            if not layer.int8
        ]
        facts: dict[str, object] = {
            "measured loss" if result.labelled else "estimated loss": found.loss,
            "in INT8": f"{len(found.layers) - len(rows)} of {len(found.layers)} layers, "
            f"{found.share:.1%} of the work",
            "ranges": found.method,
        }
        print()
        print_facts(
            _TITLES[pattern], facts | (comparison_facts(found.agreement) if found.agreement else {})
        )
        if rows:
            print()
            print_table(rows, "><><", ("float layer", "weights", "work", "why"))
