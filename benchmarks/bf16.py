"""The AP that the CPU's default precision loses: `python -m benchmarks.bf16 DATA [--detr]`.

A loss on 206 images is noisy by about 0.3 points, so each model is scored at several input sizes.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

from boxforge import Detector
from boxforge.export import export_model
from boxforge.measure import evaluate

SIZES = {
    "yolov5n.pt": (None, 512, 576, 640, 704),
    "yolo-fastest-1.1.weights": (None, 256, 288, 352, 384),
    "yolo-fastest-1.1-xl.weights": (None, 256, 288, 352, 384),
}
DETR = "facebook/detr-resnet-50"


def report(name, model, sizes, folder):
    losses = []
    for size in sizes:
        both = [Detector(model, device="cpu", size=size, precision=p) for p in ("fp32", "auto")]
        full, default = (100 * evaluate(d, folder, folder / "instances.json").ap for d in both)
        losses.append(full - default)
    by_size = np.round(losses, 2).tolist()
    print(f"{name} on {both[1]} loses {np.mean(losses):.2f} points: {by_size}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--detr", action="store_true", help="it takes five minutes more")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    weights, folder = given.data / "weights", given.data / "coco-val"
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary) / "model.onnx"
        for name, sizes in SIZES.items():
            export_model(weights / name, path, names=weights / "coco.names")
            report(name, path, sizes, folder)
        if given.detr:
            report(DETR, export_model(DETR, path).path, (None, 512, 640), folder)


if __name__ == "__main__":
    main()
