import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from boxforge.cli import options
from boxforge.cli.output import megabytes, print_facts, spec_facts
from boxforge.errors import OptionError
from boxforge.files import output_path
from boxforge.spec import EnginePrecision


def export(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A YOLO .pt, Darknet .weights, a Faster R-CNN checkpoint or torchvision name, "
            "a DETR hub name or folder, a state dict, or your own .onnx."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the source's name, here.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The input size. Default: the source's.")
    ] = None,
    images: options.CheckImages = None,
    raw: Annotated[
        bool,
        typer.Option(
            "--raw", help="Write the graph that `build --raw` compiles, for other servers."
        ),
    ] = False,
    precision: Annotated[
        EnginePrecision | None, typer.Option(help="With --raw. Default: fp16.")
    ] = None,
    batch: Annotated[int, typer.Option(help="With --raw: above 1, the batch size is free.")] = 1,
    cfg: options.Cfg = None,
    arch: options.Arch = None,
    entry: options.Entry = None,
    settings: options.Settings = None,
    nms_free: options.NmsFree = False,
    layout: options.Layout = None,
    names: options.Names = None,
    resize: options.ResizeRule = None,
    interpolation: options.InterpolationRule = None,
    channels: options.ChannelOrder = None,
    mean: options.Mean = None,
    std: options.Std = None,
    fill: options.Fill = None,
) -> None:
    """Turn a checkpoint into one ONNX file, and check it against the source."""
    name = source or arch
    if name is None:
        raise OptionError("Give a SOURCE to export, or --arch for a network with random weights.")
    if not raw and (precision or batch != 1):
        raise OptionError("--precision and --batch go with --raw. A model itself serves all.")
    is_onnx = name.lower().endswith(".onnx")
    suffix = ".raw.onnx" if raw else ".boxforge.onnx" if is_onnx else ".onnx"
    path = output_path(output or default_output(name, suffix), ".onnx", source)
    write_raw = partial(_write_raw, path, precision or "fp16", size, batch, images)
    if raw and is_onnx and not layout:
        write_raw(Path(name))
        return
    from boxforge.export import export_model

    write = partial(
        export_model,
        source,
        cfg=cfg,
        arch=arch,
        layout=layout,
        entry=entry,
        settings=options.parsed_settings(settings),
        nms_free=nms_free,
        names=names,
        size=size,
        resize=resize,
        interpolation=interpolation,
        channels=channels,
        mean=mean,
        std=std,
        fill=fill,
        images=images or (),
    )
    if raw:
        with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
            write_raw(write(Path(folder) / "model.onnx").path)
    else:
        exported = write(path)
        _print_written(path, {**spec_facts(exported.spec), "checked": exported.agreement})


def _write_raw(
    path: Path,
    precision: EnginePrecision,
    size: str | None,
    batch: int,
    images: Path | None,
    model: Path,
) -> None:
    from boxforge.runtime.raw import export_raw

    written = export_raw(
        model, path, precision=precision, size=size, batch=batch, images=images or ()
    )
    facts = {"inputs": written.inputs, "outputs": written.outputs, "checked": written.agreement}
    _print_written(path, {**spec_facts(written.spec), "precision": precision, **facts})


def _print_written(path: Path, facts: dict[str, object]) -> None:
    print_facts(f"Wrote {path} ({megabytes(path.stat().st_size)})", facts)


def default_output(source: str, suffix: str) -> Path:
    """A folder or a hub name keeps any dots in its name."""
    path = Path(source).resolve()
    return Path((path.stem if path.is_file() else path.name) + suffix)
