"""`export_model`: pick the importer, assemble the graph, check it, and only then keep it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import onnx_ir as ir
from torch import nn

from boxforge.errors import ModelError
from boxforge.export import darknet, detr, yolov5
from boxforge.export.assemble import assemble
from boxforge.export.family import Imported, Request
from boxforge.export.names import given_names
from boxforge.export.source import SourceBackend
from boxforge.files import StrPath, output_path, replacing
from boxforge.recipe import Interpolation, Resize, SizeLike
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend
from boxforge.runtime.check import Agreement, check, check_frames
from boxforge.spec import Spec

log = logging.getLogger(__name__)


class Importer(Protocol):
    SOURCES: str

    def accepts(self, request: Request) -> bool: ...
    def load(self, request: Request) -> Imported: ...


IMPORTERS: tuple[Importer, ...] = (darknet, yolov5, detr)


@dataclass(frozen=True)
class Exported:
    path: Path
    spec: Spec
    agreement: Agreement
    """How closely the file's detections follow the source's."""


def export_model(
    source: StrPath | nn.Module,
    output: StrPath,
    *,
    cfg: StrPath | None = None,
    names: StrPath | Sequence[str] | None = None,
    size: SizeLike | None = None,
    resize: Resize | None = None,
    interpolation: Interpolation | None = None,
    images: StrPath | Sequence[StrPath] = (),
) -> Exported:
    """Write `source` as one ONNX file that holds everything a `Detector` needs.

    `source` is a checkpoint, a Hugging Face name or folder, or a live module, which is left as it
    is. `names`, `size`, `resize` and `interpolation` replace what the source says. The file is
    checked against the source on `images`, or on generated pictures, and is not written if their
    detections differ.
    """
    path = output_path(output, ".onnx", source)
    frames = check_frames(images)
    request = Request(
        source if isinstance(source, nn.Module) else Path(source), Path(cfg) if cfg else None
    )
    imported = _importer_for(request).load(request)
    spec = imported.spec
    recipe = replace(
        spec.recipe,
        size=spec.recipe.canvas(size),
        resize=resize or spec.recipe.resize,
        interpolation=interpolation or spec.recipe.interpolation,
    )
    spec = replace(spec, recipe=recipe)
    if names is not None:
        spec = replace(spec, names=given_names(names, len(spec.names)))
    elif spec.names[0] == "0":
        log.warning("The source has no class names, so they are numbers. Give them with --names.")
    imported = replace(imported, spec=spec)
    _require_finite(imported.network)

    log.info("Exporting a %s model", spec.family)
    with replacing(path) as draft:
        ir.save(assemble(imported), draft)
        agreement = check(OnnxRuntimeBackend(draft), SourceBackend(imported), frames)
    return Exported(path, spec, agreement)


def _importer_for(request: Request) -> Importer:
    source = request.source
    if isinstance(source, Path) and not source.exists() and not detr.accepts(request):
        raise ModelError(f"{source} does not exist.")
    for importer in IMPORTERS:
        if importer.accepts(request):
            return importer
    known = "".join(f"\n  {importer.SOURCES}" for importer in IMPORTERS)
    name = source if isinstance(source, Path) else type(source).__name__
    raise ModelError(f"{name} is not a detector that boxforge can export. It takes:{known}")


def _require_finite(network: nn.Module) -> None:
    for name, tensor in network.state_dict().items():
        if not tensor.isfinite().all():
            raise ModelError(
                f"The weights hold NaN or infinity, first in {name}. Training probably diverged: "
                "export an earlier checkpoint."
            )
