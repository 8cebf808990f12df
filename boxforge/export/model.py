"""`export_model`: pick the importer, assemble the graph, check it, and only then keep it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir
from torch import nn

from boxforge.errors import BoxforgeError, ModelError, OptionError
from boxforge.export import darknet, detr, named, own, rcnn, ultralytics, yolov5
from boxforge.export.assemble import assemble
from boxforge.export.family import Imported, Request
from boxforge.export.names import given_names
from boxforge.export.source import SourceBackend
from boxforge.files import StrPath, output_path, replacing, require_downloaded
from boxforge.recipe import Channels, Interpolation, Resize, SizeLike, Triple
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend
from boxforge.runtime.check import Agreement, check, check_frames
from boxforge.runtime.model_file import read_spec
from boxforge.runtime.pictures import Frame
from boxforge.spec import Architecture, Spec

log = logging.getLogger(__name__)

MAX_WEIGHT_BYTES = 2_100_000_000  # what one ONNX file can hold, less room for the graph


class Importer(Protocol):
    @property
    def SOURCES(self) -> str:  # noqa: N802
        """What it takes, in a user's words."""

    @property
    def OPTIONS(self) -> tuple[str, ...]:  # noqa: N802
        """The fields of a `Request` that are meant for it alone."""

    def accepts(self, request: Request) -> bool: ...
    def load(self, request: Request) -> Imported: ...


IMPORTERS: tuple[Importer, ...] = (named, own, darknet, yolov5, ultralytics, rcnn, detr)


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec
    agreement: Agreement
    """How closely the file's detections follow the source's."""


def export_model(
    source: StrPath | nn.Module | Imported | None,
    output: StrPath,
    *,
    cfg: StrPath | None = None,
    arch: Architecture | None = None,
    layout: str | None = None,
    nms_free: bool = False,
    entry: str | None = None,
    settings: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
    size: SizeLike | None = None,
    resize: Resize | None = None,
    interpolation: Interpolation | None = None,
    channels: Channels | None = None,
    mean: Triple | None = None,
    std: Triple | None = None,
    fill: Triple | None = None,
    images: StrPath | Sequence[StrPath] = (),
) -> Exported:
    """Write `source` as one ONNX file that holds everything a `Detector` needs.

    `source` is a checkpoint, a torchvision or Hugging Face name, a folder, or a live module, which
    is left as it is. A YOLO's state dict needs `arch`, and with no source `arch` gets random
    weights. `entry` picks one of a checkpoint's sets of weights, and `settings` are those of a
    Faster R-CNN. Your own module or ONNX file needs `layout` and `resize`. `names` and the fields
    of the recipe, from `size` to `fill`, replace what the source says.

    The file is checked against the source on `images`, or on generated pictures, and is not written
    if their detections differ.
    """
    path = output_path(output, ".onnx", source)
    frames = check_frames(images)
    recipe: dict[str, object] = {"size": size, "resize": resize, "interpolation": interpolation}
    recipe |= {"channels": channels, "mean": mean, "std": std, "fill": fill}
    given: dict[str, Any] = {field: value for field, value in recipe.items() if value is not None}
    class_names = None if names is None else given_names(names)
    if isinstance(source, Imported):
        imported = source
    else:
        origin = source if isinstance(source, nn.Module | None) else Path(source)
        request = Request(
            origin,
            Path(cfg) if cfg else None,
            arch,
            layout,
            nms_free,
            class_names,
            given,
            entry,
            settings or {},
        )
        imported = _importer_for(request).load(request)
    imported = replace(imported, spec=_overridden(imported.spec, class_names, given))
    _require_exportable(imported.network)

    log.info("Exporting %s", imported.spec.family)
    with suppress(OSError, ModelError):
        if read_spec(path.read_bytes(), path).int8:
            log.warning("%s has an INT8 plan, and the new file will not. Calibrate it again.", path)
    with replacing(path) as draft:
        agreement = _write_checked(imported, draft, frames)
    return Exported(path, imported.spec, agreement)


def _write_checked(imported: Imported, path: Path, frames: Sequence[Frame]) -> Agreement:
    """Use the quick tracer if it gives a graph that passes the check, and else the symbolic one."""

    def write(quickly: bool) -> Agreement:
        ir.save(assemble(imported, quickly), path)
        return check(OnnxRuntimeBackend(path), SourceBackend(imported), frames)

    if not imported.spec.regions:  # only the symbolic tracer can emit our operators
        try:
            return write(quickly=True)
        except BoxforgeError as error:
            log.debug("Tracing again, with symbolic shapes: %s", error)
    return write(quickly=False)


def _importer_for(request: Request) -> Importer:
    source = request.source
    if (
        isinstance(source, Path)
        and not source.exists()
        and not (rcnn.is_name(source) or detr.accepts(request))
    ):
        raise ModelError(f"{source} does not exist.")
    if isinstance(source, Path) and source.is_file():
        require_downloaded(source)
    importer = next((importer for importer in IMPORTERS if importer.accepts(request)), None)
    if importer is None:
        known = "".join(f"\n  {importer.SOURCES}" for importer in IMPORTERS)
        name = source if isinstance(source, Path | None) else type(source).__name__
        raise ModelError(f"boxforge does not recognise the detector in {name}. It takes:{known}")
    for option in {name for other in IMPORTERS for name in other.OPTIONS} - set(importer.OPTIONS):
        if getattr(request, option):
            sources = "; or ".join(other.SOURCES for other in IMPORTERS if option in other.OPTIONS)
            raise OptionError(f"--{option.replace('_', '-')} goes only with {sources}.")
    return importer


def _overridden(spec: Spec, names: tuple[str, ...] | None, recipe: dict[str, Any]) -> Spec:
    if names and spec.regions and spec.family != "rcnn" and len(names) == len(spec.names) + 1:
        log.info("The first name, %s, is the background's, and is left out.", names[0])
        names = names[1:]
    if names is not None and len(names) != len(spec.names):
        raise OptionError(
            f"The list has {len(names)} names, but the model has {len(spec.names)} classes. "
            "Give one name for each class, in the order of training."
        )
    if names is None and spec.trained and spec.names[0].isdigit():
        log.warning("The source has no class names, so they are numbers. Give them with --names.")
    if "size" in recipe and spec.recipe.multiple is None:
        spec.recipe.canvas(recipe["size"])
    return replace(spec, names=names or spec.names, recipe=replace(spec.recipe, **recipe))


def _require_exportable(network: nn.Module) -> None:
    tensors = network.state_dict()
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > MAX_WEIGHT_BYTES:
        raise ModelError(f"The weights take {size:,} bytes, and one ONNX file holds under 2 GB.")
    for name, tensor in tensors.items():
        if not tensor.sum().isfinite():
            raise ModelError(
                f"The weights hold NaN or infinity, first in {name}. Training probably diverged: "
                "export an earlier checkpoint."
            )
