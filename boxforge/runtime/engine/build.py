"""Get an engine for a model: from the cache, or by building and checking one."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from boxforge.errors import BuildError, CheckError, ModelError, OptionError, UnavailableError
from boxforge.files import StrPath, cache_folder, code_digest, digest, output_path
from boxforge.kernels import cuda, tensorrt
from boxforge.recipe import SizeLike
from boxforge.runtime.backends.base import Backend
from boxforge.runtime.backends.tensorrt import open_on_tensorrt
from boxforge.runtime.check import Agreement, check, check_frames
from boxforge.runtime.engine import builder
from boxforge.runtime.engine.file import EngineFile, Platform
from boxforge.runtime.model_file import is_engine, read_model, read_spec
from boxforge.runtime.options import Compiled, Options
from boxforge.runtime.pictures import Frame
from boxforge.spec import Precision

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)

_FIRST_WITH_INT8 = 61


@dataclass(frozen=True)
class Built:
    path: Path
    engine: EngineFile
    cached: bool
    """Whether an earlier build was reused."""
    agreement: Agreement | None
    """How closely it follows the FP32 model. None if it was not run."""


def build_engine(
    model: StrPath,
    output: StrPath | None = None,
    *,
    precision: Precision = "fp16",
    size: SizeLike | None = None,
    batch: int = 1,
    max_detections: int | None = None,
    raw: bool = False,
    sm: int | None = None,
    images: StrPath | Sequence[StrPath] = (),
    device: int = 0,
) -> Built:
    """Build an exported model into the cache, where a `Detector` finds it, and into `output`.

    On a GPU the engine is checked against the FP32 model, on `images` or on generated pictures,
    and is not kept if their detections differ. `sm` builds with TensorRT-RTX for a GPU that is not
    present. `raw` leaves out NMS, and with it the need for our plugins.
    """
    source, options = Path(model), Options.parse(precision, size, batch, max_detections)
    if is_engine(source):
        raise OptionError(f"{source} is already an engine. Give the .onnx model.")
    path = None if output is None else output_path(output, ".engine")
    frames = check_frames(images)
    gpu = gpu_to_build_on(sm, device, precision)
    built = _obtain(source, options, raw, gpu, sm, frames)
    if gpu and built.cached:
        try:
            built = replace(built, agreement=check_engine(built.engine, source, gpu, frames))
        except CheckError:
            built.path.unlink(missing_ok=True)
            raise
    if path:
        built.engine.write(path)
    return replace(built, path=path or built.path)


def gpu_to_build_on(sm: int | None, device: int, precision: Precision) -> cuda.Device | None:
    """None if the build is for an absent GPU. Raises if that cannot be done."""
    tensorrt.load()
    if sm is None and (tensorrt.module_name() != tensorrt.RTX or device or cuda.has_gpu()):
        return _able_to_run(precision, cuda.open_device(device))
    if tensorrt.module_name() != tensorrt.RTX:
        raise UnavailableError("Only TensorRT-RTX builds for a GPU that is absent. Drop --sm.")
    if sm is not None and sm not in _rtx_architectures():
        raise OptionError(
            f"TensorRT-RTX builds for --sm {', '.join(map(str, _rtx_architectures()))}, not {sm}. "
            "For any other GPU, Jetson included, copy the .onnx model there and build on it."
        )
    return None


def open_engine(path: Path, options: Options, device: int) -> Backend:
    """The `tensorrt` backend for an engine file, or for a model through the cache."""
    if is_engine(path):
        engine = EngineFile.read(path)
        _require_built_with(engine.compiled, options, path)
        gpu = cuda.open_device(device)
        engine.require_runs_on(gpu, path)
    else:
        gpu = _able_to_run(options.precision, cuda.open_device(device))
        engine = _obtain(path, options, False, gpu, None, ()).engine
    return open_on_tensorrt(engine.plan, engine.compiled, gpu)


def check_engine(
    engine: EngineFile, model: Path, gpu: cuda.Device, frames: Sequence[Frame] = ()
) -> Agreement:
    from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend

    with closing(open_on_tensorrt(engine.plan, engine.compiled, gpu)) as tested:
        reference = OnnxRuntimeBackend(model)
        return check(tested, reference, frames or check_frames(), engine.compiled.slots)


def _obtain(
    model: Path,
    options: Options,
    raw: bool,
    gpu: cuda.Device | None,
    sm: int | None,
    frames: Sequence[Frame],
) -> Built:
    from filelock import FileLock

    platform = Platform(tensorrt.version(), None, sm)
    if gpu:
        platform = replace(platform, gpu=gpu.name, sm=gpu.sm, multiprocessors=gpu.multiprocessors)
    content = model.read_bytes()
    compiled = Compiled.choose(read_spec(content, model), options, raw)
    key = digest(content, compiled, platform, code_digest("onnx", "onnx-ir", "polygraphy"))
    try:
        if cached := _from_cache(path := cache_folder("engines") / f"{key}.engine"):
            return cached
        locked = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise UnavailableError(
            f"The cache of engines cannot be written ({error}). Set BOXFORGE_CACHE to a folder "
            "that can, or run an .engine that was built beforehand."
        ) from error
    with locked:
        if cached := _from_cache(path):  # another process built it while we waited
            return cached
        log.info("Building an %s engine (%s)", compiled.precision, platform)
        lowered = compiled.lower(
            read_model(model, content)[0],
            1 if compiled.batch == 1 else None,
            fused_norms=tensorrt.parses_fused_norms(),
        )
        del content
        plan = _compile(lowered, compiled.precision, _order(compiled.batch, gpu, platform))
        engine = EngineFile(plan, compiled, platform)
        agreement = check_engine(engine, model, gpu, frames) if gpu else None
        engine.write(path)
    return Built(path, engine, False, agreement)


def _compile(lowered: "ir.Model", precision: Precision, order: builder.Order) -> bytes:
    """On Orin, TensorRT can make a DQ's output FP32 and then find no kernel for its FP16 scale.

    Only the build shows which graphs it does this to. FP16 comes first, since it moves fewer bytes.
    """
    from boxforge.graph.widen import widen_quantization

    try:
        return builder.compile_plan(lowered, order)
    except BuildError as error:
        if precision != "int8" or isinstance(error, builder.KilledError):
            raise
        log.info("TensorRT refused INT8 with FP16 scales. Building with the same scales in FP32")
        log.debug("%s", error)
    widen_quantization(lowered)
    return builder.compile_plan(lowered, order)


def _able_to_run(precision: Precision | None, gpu: cuda.Device) -> cuda.Device:
    if precision == "int8" and gpu.sm < _FIRST_WITH_INT8:
        raise UnavailableError(f"{gpu.name} (sm_{gpu.sm}) has no INT8 arithmetic. Use fp16.")
    return gpu


def _order(batch: int, gpu: cuda.Device | None, platform: Platform) -> builder.Order:
    device = gpu.index if gpu and gpu.sm not in _rtx_architectures() else None
    # The default is all of the memory, which on a Jetson is also the system's and the builder's.
    workspace = cuda.free_memory(gpu) // 2 if gpu else None
    if tensorrt.module_name() == tensorrt.RTX:
        return builder.Order(batch, device, platform.sm, None, workspace)
    timings = cache_folder("timings").resolve() / digest(b"", platform)
    return builder.Order(batch, device, platform.sm, str(timings), workspace)


def _from_cache(path: Path) -> Built | None:
    with suppress(FileNotFoundError, ModelError):  # a damaged entry is built again
        return Built(path, EngineFile.read(path), True, None)
    return None


def _rtx_architectures() -> list[int]:
    if tensorrt.module_name() != tensorrt.RTX:
        return []
    names = tensorrt.load().ComputeCapability.__members__
    return [int(name[2:]) for name in names if name.startswith("SM")]


def _require_built_with(compiled: Compiled, options: Options, path: Path) -> None:
    if options.precision not in (None, compiled.precision):
        fault = f"in {compiled.precision}, not {options.precision}"
    elif options.size not in (None, compiled.canvas):
        fault = f"for a {compiled.canvas} canvas, not {options.size}"
    elif (options.batch or 1) > compiled.batch:
        fault = f"for batches of up to {compiled.batch}, not {options.batch}"
    elif (options.max_detections or 1) > (room := compiled.spec.thresholds.max_detections):
        fault = f"for up to {room} detections, not {options.max_detections}"
    else:
        return
    raise OptionError(f"{path} was built {fault}. Build another, or run the .onnx model.")
