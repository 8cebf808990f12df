import tempfile
from pathlib import Path
from typing import Annotated

import typer

from boxforge.cli import options
from boxforge.cli.export import default_output
from boxforge.cli.inspect import engine_facts
from boxforge.cli.output import megabytes, print_facts
from boxforge.errors import OptionError
from boxforge.files import output_path
from boxforge.spec import Precision


def build(
    source: Annotated[
        str, typer.Argument(help="An exported .onnx, or anything that export takes.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The .engine. Without it, a model's engine goes to the cache, where detect "
            "finds it, and a checkpoint's takes its name.",
        ),
    ] = None,
    precision: Annotated[Precision, typer.Option(help="Decoding and NMS stay fp32.")] = "fp16",
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The canvas. Default: the model's size.")
    ] = None,
    batch: Annotated[int, typer.Option(help="The most pictures in one run.")] = 1,
    max_detections: Annotated[
        int | None, typer.Option(help="The most boxes for a picture. Default: 300.")
    ] = None,
    sm: Annotated[
        int | None, typer.Option(help="Build for a GPU that is absent, such as 89 (TensorRT-RTX).")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="No NMS and no plugins: for trtexec, Triton and C++.")
    ] = False,
    device: Annotated[int, typer.Option(help="Which GPU.")] = 0,
    images: options.CheckImages = None,
    cfg: options.Cfg = None,
    arch: options.Arch = None,
    nms_free: options.NmsFree = False,
    names: options.Names = None,
    resize: options.ResizeRule = None,
    interpolation: options.InterpolationRule = None,
) -> None:
    """Compile a TensorRT engine, and check it against the FP32 model."""
    from boxforge.runtime.engine.build import build_engine, gpu_to_build_on
    from boxforge.runtime.options import Options

    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
        model = Path(source)
        if model.suffix.lower() not in (".onnx", ".engine"):
            # Whatever would stop the build should do so before the export.
            output = output_path(output or default_output(source, ".engine"), ".engine")
            Options.parse(precision, size, batch, max_detections)
            gpu_to_build_on(sm, device)
            from boxforge.export import export_model

            model = export_model(
                source,
                Path(folder) / "model.onnx",
                cfg=cfg,
                arch=arch,
                nms_free=nms_free,
                names=names,
                size=size,
                resize=resize,
                interpolation=interpolation,
                images=images or (),
            ).path
        elif cfg or arch or nms_free or names or resize or interpolation:
            raise OptionError(f"{model} is already exported. Options for the source go to export.")
        built = build_engine(
            model,
            output,
            precision=precision,
            size=size,
            batch=batch,
            max_detections=max_detections,
            raw=raw,
            sm=sm,
            images=images or (),
            device=device,
        )
    verb = "Wrote" if output else "Already cached:" if built.cached else "Cached"
    checked = built.agreement or "no: the engine was not run, since its GPU is not here"
    print_facts(
        f"{verb} {built.path} ({megabytes(len(built.engine.plan))}) with its .json",
        {**engine_facts(built.engine), "checked": checked},
    )
