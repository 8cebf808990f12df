"""The files of `--report`: the figures, a plot of the layers, and the worst pictures."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from boxforge.calib.result import Calibrated, PatternResult
from boxforge.calib.sample import Sample
from boxforge.files import write_atomically
from boxforge.graph.int8.plan import PATTERN_NAMES
from boxforge.runtime.detector import Detector
from boxforge.runtime.drawing import draw
from boxforge.runtime.pictures import Frame, as_frame, save_picture

WORST = 4
_INT8, _FLOAT, _INK, _GRID = "#3b7dd8", "#e8833a", "#222222", "#e4e4e4"


def write_report(
    folder: Path, result: Calibrated, worst: Sequence[Sample], detectors: Sequence[Detector]
) -> None:
    write_atomically(folder / "report.json", json.dumps(result.to_dict(), indent=1).encode())
    plots = [_plot(PATTERN_NAMES[pattern], found) for pattern, found in result.patterns.items()]
    save_picture(np.vstack(plots), folder / "sensitivity.png")
    for rank, sample in enumerate(worst[:WORST], start=1):
        frame, name = sample.frame(), Path(sample.name).name
        sides = [
            _titled(draw(frame, side(frame)), f"{side.precision.upper()}: {name}")
            for side in detectors
        ]
        save_picture(np.hstack(sides), folder / f"worst-{rank}.png")


def _plot(name: str, result: PatternResult) -> Frame:
    image = Image.new("RGB", (1100, 470), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    left, right, step = 80, 1080, 1000 / len(result.layers)
    pen.text(
        (left, 10),
        f"On {name}: {result.share:.0%} of the work in INT8",
        _INK,
        ImageFont.load_default(20),
    )
    panels = [
        (
            "AP points lost when this layer alone is INT8",
            [layer.points or 0 for layer in result.layers],
            70,
            250,
        ),
        (
            "Share of the work, %, by layer from the input on",
            [100 * layer.share for layer in result.layers],
            310,
            430,
        ),
    ]
    for title, values, top, bottom in panels:
        highest = max(values) or 1
        pen.text(
            (left, top - 26), title + ": no ranking was needed" * (not any(values)), _INK, font
        )
        for part in (0, 0.5, 1):
            y = bottom - (bottom - top) * part
            pen.line((left, y, right, y), _GRID)
            pen.text((left - 8, y), f"{highest * part:.2g}", _INK, font, anchor="rm")
        for index, (layer, value) in enumerate(zip(result.layers, values, strict=True)):
            x, y = left + index * step, bottom - (bottom - top) * value / highest
            pen.rectangle(
                (x, min(y, bottom - 1), x + step * 0.8, bottom), _INT8 if layer.int8 else _FLOAT
            )
            if index % 10 == 0:
                pen.text((x + step * 0.4, bottom + 6), str(index), _INK, font, anchor="ma")
    for x, colour, label in [(870, _INT8, "INT8"), (960, _FLOAT, "kept in float")]:
        pen.rectangle((x, 16, x + 14, 30), colour)
        pen.text((x + 20, 14), label, _INK, font)
    return as_frame(image)


def _titled(frame: Frame, title: str) -> Frame:
    strip = Image.new("RGB", (frame.shape[1], 26), "white")
    ImageDraw.Draw(strip).text((6, 4), title, _INK, ImageFont.load_default(15))
    return np.vstack([as_frame(strip), frame])
