from pathlib import Path
from typing import Annotated

import typer

from boxforge.cli import options
from boxforge.cli.output import megabytes, print_facts, spec_facts


def export(
    source: Annotated[
        str,
        typer.Argument(help="A YOLOv5 or v3 .pt, Darknet .weights, or a DETR hub name or folder."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the source's name, here.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The input size. Default: the source's.")
    ] = None,
    images: options.CheckImages = None,
    cfg: options.Cfg = None,
    names: options.Names = None,
    resize: options.ResizeRule = None,
    interpolation: options.InterpolationRule = None,
) -> None:
    """Turn a checkpoint into one ONNX file, and check it against the source."""
    from boxforge.export import export_model

    exported = export_model(
        source,
        output or default_output(source, ".onnx"),
        cfg=cfg,
        names=names,
        size=size,
        resize=resize,
        interpolation=interpolation,
        images=images or (),
    )
    print_facts(
        f"Wrote {exported.path} ({megabytes(exported.path.stat().st_size)})",
        {**spec_facts(exported.spec), "checked": exported.agreement},
    )


def default_output(source: str, suffix: str) -> Path:
    """A folder or a hub name keeps any dots in its name."""
    path = Path(source).resolve()
    return Path((path.stem if path.is_file() else path.name) + suffix)
