import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from boxforge.cli import options
from boxforge.cli.calibrate import print_calibration
from boxforge.cli.export import default_output
from boxforge.cli.inspect import engine_facts
from boxforge.cli.output import megabytes, print_facts, speed_ratio
from boxforge.errors import OptionError
from boxforge.files import output_path
from boxforge.spec import EnginePrecision

if TYPE_CHECKING:
    from boxforge.runtime.pictures import Frame

log = logging.getLogger(__name__)

_INT8_ON_RTX = (
    "TensorRT-RTX does not fuse activations into INT8 convolutions, so this engine will run more "
    "kernels and move more memory than an FP16 one, and will probably be slower. Use --precision "
    "fp16 unless you need the smaller weights, or build with mainline TensorRT."
)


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
    precision: Annotated[
        EnginePrecision, typer.Option(help="Decoding and NMS stay fp32.")
    ] = "fp16",
    size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The canvas. Default: the model's size.")
    ] = None,
    batch: Annotated[int, typer.Option(help="The most pictures in one run.")] = 1,
    max_detections: Annotated[
        int | None, typer.Option(help="The most boxes for a picture. Default: the model's.")
    ] = None,
    sm: Annotated[
        int | None, typer.Option(help="Build for a GPU that is absent, such as 89 (TensorRT-RTX).")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="No NMS and no plugins: for trtexec, Triton and C++.")
    ] = False,
    device: Annotated[int, typer.Option(help="Which GPU.")] = 0,
    images: Annotated[
        Path | None,
        typer.Option(
            help="Pictures to check the engine on and, for int8, to calibrate on if it is not yet."
        ),
    ] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS",
            help="Calibrate to this loss of AP, even if there is a plan. Default: 0.5.",
        ),
    ] = None,
    ap: options.KnownAp = None,
    cfg: options.Cfg = None,
    arch: options.Arch = None,
    entry: options.Entry = None,
    settings: options.Settings = None,
    nms_free: options.NmsFree = False,
    names: options.Names = None,
    resize: options.ResizeRule = None,
    interpolation: options.InterpolationRule = None,
) -> None:
    """Compile a TensorRT engine, and check it against the FP32 model."""
    from boxforge.kernels import tensorrt
    from boxforge.runtime.check import check_frames
    from boxforge.runtime.engine.build import build_engine, gpu_to_build_on
    from boxforge.runtime.options import Options
    from boxforge.runtime.picture_files import is_video

    model = Path(source)
    exported = model.suffix.lower() in (".onnx", ".engine")
    if exported and (
        cfg or arch or entry or settings or nms_free or names or resize or interpolation
    ):
        raise OptionError(f"{model} is already exported. Options for the source go to export.")
    budgeted = max_drop is not None or ap is not None
    if budgeted and precision != "int8":
        raise OptionError("--max-drop and --ap go with --precision int8.")
    uncalibrated = precision == "int8" and (budgeted or not (exported and _has_plan(model)))
    if uncalibrated and images is None:
        raise OptionError(
            "INT8 must be calibrated: give --images, or run `boxforge calibrate` first."
        )
    if uncalibrated or not exported:  # the model will be a temporary one, so the cache will not do
        output = output_path(output or default_output(source, ".engine"), ".engine")
    # Whatever would stop the build should do so before the long steps.
    Options.parse(precision, size, batch, max_detections)
    gpu_to_build_on(sm, device, precision)
    if precision == "int8" and tensorrt.module_name() == tensorrt.RTX:
        log.warning(_INT8_ON_RTX)
    pictures = images if images and not is_video(images) else ()

    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
        temporary = Path(folder) / "model.onnx"
        if not exported:
            from boxforge.export import export_model

            model = export_model(
                source,
                temporary,
                cfg=cfg,
                arch=arch,
                entry=entry,
                settings=options.parsed_settings(settings),
                nms_free=nms_free,
                names=names,
                size=size,
                resize=resize,
                interpolation=interpolation,
                images=pictures,
            ).path
        if uncalibrated and images:
            from boxforge.calib import calibrate

            print_calibration(
                "Calibrated",
                calibrate(
                    model,
                    images,
                    temporary,
                    max_drop=0.5 if max_drop is None else max_drop,
                    ap=ap,
                    target="tensorrt",
                    size=size,
                ),
            )
            print()
            model = temporary
        shared: Any = {
            "size": size,
            "batch": batch,
            "max_detections": max_detections,
            "device": device,
        }
        built = build_engine(
            model, output, precision=precision, sm=sm, raw=raw, images=pictures, **shared
        )
        facts = engine_facts(built.engine)
        facts["checked"] = (
            built.agreement or "no: the engine was not run, since its GPU is not here"
        )
        if precision == "int8" and built.agreement:
            facts["speed"] = _against_fp16(built.path, model, check_frames(pictures), shared)
        elif precision == "int8" and tensorrt.module_name() == tensorrt.RTX:
            facts["speed"] = "not measured; on TensorRT-RTX, expect FP16 to be faster"
    verb = "Wrote" if output else "Already cached:" if built.cached else "Cached"
    print_facts(f"{verb} {built.path} ({megabytes(len(built.engine.plan))}) with its .json", facts)


def _has_plan(model: Path) -> bool:
    from boxforge.graph.int8.plan import planned_patterns
    from boxforge.runtime.model_file import is_engine, read_model

    return is_engine(model) or "tensorrt" in planned_patterns(read_model(model)[0])


def _against_fp16(engine: Path, model: Path, frames: "list[Frame]", shared: Any) -> str:
    """INT8 is not always faster, and only a race on this GPU can tell."""
    from boxforge.measure.latency import race
    from boxforge.runtime.detector import Detector

    with (
        Detector(model, backend="tensorrt", precision="fp16", **shared) as half,
        Detector(engine, **shared) as int8,
    ):
        return speed_ratio("FP16", *race([half, int8], frames * 4))
