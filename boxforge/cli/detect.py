import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from boxforge.cli import options
from boxforge.cli.output import complain, print_heading, print_json, print_table
from boxforge.errors import OptionError, PictureError

if TYPE_CHECKING:
    from boxforge.detections import Detections
    from boxforge.runtime.pictures import Frame

log = logging.getLogger(__name__)


def detect(
    model: options.Model,
    inputs: Annotated[list[Path], typer.Argument(help="Pictures, folders or glob patterns.")],
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw the boxes, and save the pictures here.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="One JSON line for each picture.")
    ] = False,
    score: options.Score = None,
    iou: options.Iou = None,
    max_detections: options.MaxDetections = None,
    agnostic: options.Agnostic = None,
    best_class_only: options.BestClassOnly = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    size: options.Canvas = None,
    batch: options.Batch = None,
    device: options.Device = 0,
) -> None:
    """Find objects in pictures."""
    from boxforge.runtime.detector import Detector, Overrides
    from boxforge.runtime.drawing import draw
    from boxforge.runtime.pictures import find_pictures, save_picture

    paths = find_pictures(inputs)
    targets = _targets(paths, save) if save else {}
    overrides = Overrides(score=score, iou=iou, agnostic=agnostic, best_class_only=best_class_only)
    done = 0
    with Detector(
        model,
        backend=backend,
        precision=precision,
        size=size,
        batch=batch,
        max_detections=max_detections,
        device=device,
    ) as detector:
        for frames in _read_in_batches(paths, detector.batch_size):
            results = detector.batch(frames.values(), **overrides)
            for (path, frame), found in zip(frames.items(), results, strict=True):
                _report(path, found, as_json)
                if save:
                    save_picture(draw(frame, found), targets[path])
            done += len(frames)
    if save and done:
        log.info(
            "Saved %s", next(iter(targets.values())) if len(paths) == 1 else f"{done} in {save}"
        )
    if done < len(paths):
        if len(paths) > 1:
            complain(f"{len(paths) - done} of {len(paths)} pictures could not be read.")
        raise typer.Exit(1)


def _read_in_batches(paths: Sequence[Path], size: int) -> Iterator[dict[Path, "Frame"]]:
    """A file that cannot be read is named and passed over."""
    from boxforge.runtime.pictures import as_frame

    for start in range(0, len(paths), size):
        frames = {}
        for path in paths[start : start + size]:
            try:
                frames[path] = as_frame(path)
            except PictureError as error:
                complain(error)
        yield frames


def _targets(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Each drawing keeps its path below the inputs' common folder, so that no two collide."""
    from boxforge.runtime.pictures import SUFFIXES

    if folder.suffix.lower() in SUFFIXES and not folder.is_dir():
        raise OptionError(f"--save takes a folder, not a file like {folder}.")
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links stay links)
    root = os.path.commonpath([path.parent for path in absolute])
    sources = {path.resolve() for path in paths}
    targets = {}
    for path, full in zip(paths, absolute, strict=True):
        target = folder / full.relative_to(root)
        if target.suffix.lower() not in SUFFIXES:
            target = target.with_name(f"{target.name}.jpg")
        if target.resolve() in sources:
            raise OptionError(
                f"--save {folder} would overwrite the input {target}. Use another folder."
            )
        targets[path] = target
    return targets


def _report(path: Path, found: "Detections", as_json: bool) -> None:
    if as_json:
        print_json({"source": str(path), **found.to_dict()})
    else:
        count = f"{len(found) or 'no'} object{'s' * (len(found) != 1)}"
        print_heading(f"{path} ({found.width} wide, {found.height} high): {count}")
        rows = [(d.name, f"{d.score:.3f}", *(f"{edge:.1f}" for edge in d.box)) for d in found]
        if rows:
            print_table(rows, "<>>>>>", ("class", "score", "x1", "y1", "x2", "y2"))
    if found.limit_reached:
        log.warning("%s may hold more than these. Raise --max-detections to see them.", path)
