from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from boxforge.cli import options
from boxforge.cli.output import print_facts, print_json, print_table
from boxforge.errors import OptionError
from boxforge.spec import Precision

if TYPE_CHECKING:
    from boxforge.measure import Accuracy, Comparison


def evaluate(
    model: options.Model,
    images: Annotated[
        Path | None, typer.Option(help="The pictures. A data.yaml can name them.")
    ] = None,
    labels: options.Labels = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER",
            help="Compare with another model, or with this one in a precision such as fp32.",
        ),
    ] = None,
    rename: options.Rename = None,
    per_class: Annotated[bool, typer.Option("--by-class", help="Print each class too.")] = False,
    as_json: options.Json = False,
    score: options.Score = None,
    iou: options.Iou = None,
    max_detections: options.MaxDetections = None,
    best_class_only: options.BestClassOnly = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    size: options.Canvas = None,
    batch: options.Batch = None,
    device: options.Device = 0,
) -> None:
    """Measure COCO AP and VOC mAP on labels, or agreement with another model without any."""
    from boxforge import measure
    from boxforge.progress import track
    from boxforge.runtime.detector import Detector, Overrides
    from boxforge.runtime.picture_files import find_pictures, is_video

    if (labels is None) == (against is None) or (against and images is None):
        raise OptionError("Give --images, and either --labels or --against.")
    if images and is_video(images):
        raise OptionError(f"--images takes pictures, or a folder of them, and {images} is neither.")
    renamed = options.renamed(rename)
    overrides = Overrides(score=score, iou=iou, best_class_only=best_class_only)
    shared: Any = {"max_detections": max_detections, "device": device}
    with ExitStack() as opened:
        detector = opened.enter_context(
            Detector(model, backend=backend, precision=precision, size=size, batch=batch, **shared)
        )
        result: Accuracy | Comparison
        if labels:
            result = measure.evaluate(detector, images, labels, rename=renamed, **overrides)
        else:
            assert against is not None
            assert images is not None
            other: Any = {"model": against, "size": size}
            if against in get_args(Precision):
                exact = {"backend": "onnxruntime", "device": "cpu"}
                same = exact if against == "fp32" else {"backend": backend}
                other = {
                    "model": model,
                    "precision": against,
                    **same,
                    "size": detector.canvas,
                }
            reference = opened.enter_context(Detector(**shared | other))
            pictures = track(find_pictures(images), "Comparing")
            result = measure.compare(detector, reference, pictures, **overrides)
    if as_json:
        print_json(
            {"backend": detector.backend, "precision": detector.precision, **result.to_dict()}
        )
    elif isinstance(result, measure.Accuracy):
        _print_accuracy(f"{model} on {detector}", result, per_class)
    else:
        print_facts(f"{model} on {detector}, against {against}", comparison_facts(result))


def comparison_facts(comparison: "Comparison") -> dict[str, object]:
    return {
        "agreement": f"AP {points(comparison.ap)}, AP50 {points(comparison.ap50)} on "
        f"{comparison.pictures} pictures, with the reference as truth",
        **{
            f"boxes above {tally.score:g}": f"{tally.kept} kept, "
            f"{tally.lost} lost, {tally.gained} gained"
            for tally in comparison.tallies
        },
        "score drift": f"{comparison.score_drift:+.4f} on average, "
        f"{comparison.score_drift_size:.4f} in size",
        "overlap": f"IoU {comparison.mean_iou:.3f} on average",
    }


def points(share: float | None) -> str:
    return "-" if share is None else f"{share * 100:.2f}"


def _print_accuracy(title: str, accuracy: "Accuracy", per_class: bool) -> None:
    print_facts(
        title,
        {
            "labels": f"{accuracy.objects} objects of {len(accuracy.by_class)} classes in "
            f"{accuracy.pictures} pictures",
            "thresholds": accuracy.thresholds,
            "COCO AP": f"{points(accuracy.ap)}  "
            f"(AP50 {points(accuracy.ap50)}, AP75 {points(accuracy.ap75)})",
            "by size": f"small {points(accuracy.ap_small)}, medium {points(accuracy.ap_medium)}, "
            f"large {points(accuracy.ap_large)}",
            "VOC mAP": f"{points(accuracy.voc_map_11_point)} 11-point, "
            f"{points(accuracy.voc_map_all_point)} all-point",
        },
    )
    if per_class:
        print()
        rows = [
            (name, objects, *map(points, precisions))
            for name, (objects, *precisions) in (
                (n, row.values()) for n, row in accuracy.by_class.items()
            )
        ]
        print_table(rows, "<>>>>", ("class", "objects", "COCO AP", "11-point", "all-point"))
