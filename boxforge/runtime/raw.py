"""The graph without NMS or plugins, as an ONNX file for other servers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from boxforge.errors import OptionError
from boxforge.files import StrPath, output_path, replacing
from boxforge.graph.edit import signature
from boxforge.graph.operators import attach_functions
from boxforge.graph.tail import end_with_nms
from boxforge.graph.widen import simulate_half
from boxforge.recipe import SizeLike
from boxforge.runtime.backends.onnxruntime import OnnxRuntimeBackend, SessionBackend, open_session
from boxforge.runtime.check import Agreement, check, check_frames
from boxforge.runtime.model_file import is_engine, read_model
from boxforge.runtime.options import Compiled, Options
from boxforge.spec import METADATA_KEY, RAW_METADATA_KEY, Precision, Spec


@dataclass(frozen=True)
class Raw:
    path: Path
    spec: Spec
    inputs: str
    outputs: str
    agreement: Agreement
    """How closely it follows the model, once NMS is added."""


def export_raw(
    model: StrPath,
    output: StrPath,
    *,
    precision: Precision = "fp16",
    size: SizeLike | None = None,
    batch: int = 1,
    images: StrPath | Sequence[StrPath] = (),
) -> Raw:
    """Write what `build_engine(raw=True)` would compile. Above 1, `batch` leaves that size free."""
    source, path = Path(model), output_path(output, ".onnx", model)
    if is_engine(source):
        raise OptionError(f"{source} is an engine. Give the .onnx model.")
    portable, spec = read_model(source)
    compiled = Compiled.choose(spec, Options.parse(precision, size, batch, None), raw=True)
    lowered = compiled.lower(portable, None if batch > 1 else 1)
    if spec.recipe.resize != "shortest_edge":  # whose size limits the picture, not the canvas
        spec = replace(spec, recipe=replace(spec.recipe, size=compiled.canvas))
    lowered.metadata_props[RAW_METADATA_KEY] = spec.to_metadata()[METADATA_KEY]
    del lowered.metadata_props[METADATA_KEY]
    for value in lowered.graph.outputs:
        value.shape = ir.Shape(n if isinstance(n, int) else "batch" for n in value.shape or ())

    whole = lowered.clone()
    for value in whole.graph.outputs:
        value.name = f"raw {value.name}"
    end_with_nms(whole.graph)
    attach_functions(whole)
    simulate_half(whole)
    tested = SessionBackend(
        open_session(whole, simulate=True), spec, compiled.canvas, min(batch, 2)
    )
    tested.name, tested.precision = "the raw graph", precision
    agreement = check(tested, OnnxRuntimeBackend(source), check_frames(images))
    with replacing(path) as draft:
        ir.save(lowered, draft)
    return Raw(
        path, spec, signature(lowered.graph.inputs), signature(lowered.graph.outputs), agreement
    )
