"""`calibrate`: from pictures to a plan that is held to a budget."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from boxforge.calib import judge
from boxforge.calib.drift import Drift
from boxforge.calib.estimate import ASSUMED_AP, SHARE_LOST_PER_DRIFT, Verdict, from_drift
from boxforge.calib.prepare import Material, prepare
from boxforge.calib.ranges import METHODS
from boxforge.calib.report import write_report
from boxforge.calib.result import Calibrated, LayerResult, PatternResult, Speed
from boxforge.calib.sample import gather
from boxforge.calib.search import Search
from boxforge.errors import BudgetError, OptionError, PictureError
from boxforge.files import StrPath, output_path, replacing
from boxforge.graph.int8.plan import PATTERN_NAMES, store_plans
from boxforge.measure.labels import read_labels
from boxforge.measure.latency import race
from boxforge.measure.precision import coco_precision
from boxforge.recipe import SizeLike, require_choice
from boxforge.runtime.detector import Detector
from boxforge.runtime.model_file import is_engine, read_model
from boxforge.spec import Pattern, RangeMethod

log = logging.getLogger(__name__)

MOST_LABELLED = 2000
_VERDICTS: tuple[Verdict, ...] = ("missed", "inconclusive", "met")


def calibrate(
    model: StrPath,
    images: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    labels: StrPath | None = None,
    max_drop: float = 0.5,
    ap: float | None = None,
    target: Pattern | None = None,
    method: RangeMethod | Literal["auto"] = "auto",
    size: SizeLike | None = None,
    report: StrPath | None = None,
) -> Calibrated:
    """Add an INT8 plan to `model`, in place or in `output`. Its FP32 form stays usable.

    `images` is a folder of pictures or a video. The plan keeps in float the least work with which
    the model loses at most `max_drop` points of AP. Without `labels` that loss is estimated, as a
    share of the model's AP: give `ap`, in points, if you know it. If the budget cannot be met,
    BudgetError is raised and no model is written. `target` plans for TensorRT or the CPU alone.
    """
    source = Path(model)
    if is_engine(source):
        raise OptionError(f"{source} is an engine. Calibrate the .onnx model, then build again.")
    path = output_path(output or source, ".onnx")
    if not 0 < max_drop <= 100 or not (ap is None or 1 < ap <= 100):
        raise OptionError("max_drop and ap are in points of AP, up to 100: such as 0.5 and 37.4.")
    if target is not None:
        require_choice("target", target, Pattern)
    if method != "auto":
        require_choice("method", method, RangeMethod)
    graph, spec = read_model(source)
    canvas = None if size is None else spec.recipe.canvas(size)
    labelled = read_labels(labels, images, spec.names) if labels else []

    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder, replacing(path) as draft:
        pictures = gather(
            [each.path for each in labelled] or images, spec.recipe, canvas, Path(folder)
        )
        searched, held_out = pictures.split()
        used = {sample.name for sample in searched}
        if labelled and ap is None:
            with Detector(source, backend="onnxruntime", size=canvas) as fp32:
                ap = (
                    100
                    * coco_precision(
                        judge.scenes(fp32, [e for e in labelled if str(e.path) in used])
                    ).ap
                )
        unseen = [each for each in labelled if str(each.path) not in used][:MOST_LABELLED]
        ap = ap or ASSUMED_AP

        material = prepare(
            graph, spec.recipe, searched, list(METHODS) if method == "auto" else [method]
        )
        drift = Drift(graph, spec, pictures.usable)
        if min(drift.evidence(side).sum() for side in (searched, held_out)) < 1:
            raise PictureError(
                "The model finds next to nothing in these pictures, so they cannot show what INT8 "
                "would lose. Give pictures of the objects that it detects."
            )
        searches = {
            pattern: Search(material, drift, pattern, searched)
            for pattern in ([target] if target else PATTERN_NAMES)
        }
        for search in searches.values():
            search.meet(max_drop, ap)
        store_plans(graph, {pattern: search.plan for pattern, search in searches.items()})
        ir.save(graph, draft)

        patterns, frames = {}, [sample.frame() for sample in held_out[:8]]
        for (
            pattern,
            search,
        ) in searches.items():  # the CPU's comes last, and is the one that is timed and drawn
            int8, fp32 = judge.detectors(draft, pattern, canvas)
            drifts = drift.measure(search.plan, pattern, held_out)
            loss = (
                judge.labelled_loss(int8, fp32, unseen)
                if unseen
                else from_drift(drifts, drift.evidence(held_out), ap)
            )
            patterns[pattern] = PatternResult(
                search.method,
                search.share,
                _layers(material, search, ap),
                loss,
                judge.agreement(int8, fp32, held_out),
            )
        result = Calibrated(
            path,
            min((each.loss.verdict(max_drop) for each in patterns.values()), key=_VERDICTS.index),
            max_drop,
            ap,
            bool(unseen),
            patterns,
            len(searched),
            len(unseen or held_out),
            pictures.skipped,
            Speed(*race([fp32, int8], frames)) if "cpu" in searches else None,
        )
        if report:
            write_report(
                Path(report), result, [held_out[i] for i in np.argsort(-drifts)], int8, fp32
            )
        if result.verdict == "missed":
            raise BudgetError(
                "On pictures that the search did not use, the plan misses its budget "
                f"({result.summary}). "
                "Nothing was written. Give more pictures, use fp16, or raise --max-drop."
            )
        graph.metadata_props.update(replace(spec, int8=result.summary).to_metadata())
        ir.save(graph, draft)
    return result


def _layers(material: Material, search: Search, ap: float) -> list[LayerResult]:
    points = {
        name: SHARE_LOST_PER_DRIFT * drift * ap / len(unit)
        for unit, drift in search.sensitivities.items()
        for name in unit
    }
    results = []
    for layer in material.layers:
        name, int8 = layer.name, layer.name in search.plan.layers
        reason = (
            None
            if int8
            else search.barred.get(name) or f"alone it would lose {points[name]:.3f} points"
        )
        results.append(
            LayerResult(
                name, layer.weights.shape, material.share([name]), points.get(name), int8, reason
            )
        )
    return results
