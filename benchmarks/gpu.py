"""boxforge beside its peers on a GPU, in FP16, from a decoded frame to boxes.

    python -m benchmarks.gpu DATA [--yolov5 CHECKOUT] [--only MODEL...] [--quick]

What cannot run here is listed as not run. `benchmarks.kernels` times the kernels alone.
"""

from contextlib import closing
from itertools import product

import cv2
import numpy as np

from benchmarks.contest import Contest, Entrant, agreement
from benchmarks.material import RCNNS, from_command_line
from tests.models import write_fixed_detector

OUTSIDE = "outside the network"
GOALS = {
    **dict.fromkeys(
        ["yolov5n", "YOLO11n", "Faster R-CNN R50"], "2x its predictor, and ahead of compiled"
    ),
    "YOLOv1": "900 FPS",
    "Fast YOLO": "3,100 FPS",
    OUTSIDE: "under 0.15 ms, p99 within 1.3x of p50",
}
FRAMES = {"YOLOv1": (500, 375), "Fast YOLO": (500, 375), OUTSIDE: (640, 480)}


def entrants(name, material, checkout, device="cuda"):
    model = without_a_network(material.work) if name == OUTSIDE else material.model(name)
    for backend in ("torch", "tensorrt"):
        yield Entrant(f"boxforge, {backend}", "ours:boxforge", {"model": model, "backend": backend})
    if name in FRAMES:
        return
    source = material.source(name)
    if name == "yolov5n":
        for title, runtime in [("its predictor", "torch"), ("compiled", "compiled")]:
            options = {"weights": source, "runtime": runtime, "device": device}
            yield Entrant(title, "classic:yolov5", options, first_on_path=checkout)
    elif name == "YOLO11n":
        options = {"checkpoint": source, "device": device, "half": True}
        for title, more in {
            "its predictor": {},
            "compiled": {"compile": "reduce-overhead", "rect": False},
            "Ultralytics' TensorRT": {"form": "engine"},
        }.items():
            yield Entrant(title, "ultralytics:ultralytics", options | more)
    else:
        for title, compiled in [("its predictor", False), ("compiled", True)]:
            options = {"checkpoint": source, "arch": RCNNS[name], "device": device}
            yield Entrant(title, "plain:torchvision_faster_rcnn", options | {"compiled": compiled})
    if name not in RCNNS:
        yield Entrant("EfficientNMS at 0.25", "efficient_nms:efficient_nms", {"model": model})


def without_a_network(folder, rows=25_200, classes=80):
    """yolov5n's canvas and number of scores, of which 100 pass. Copying them counts against us."""
    random = np.random.default_rng(0)
    boxes = np.sort(random.uniform(80, 560, (rows, 2, 2)), axis=1).reshape(rows, 4)
    scores = np.zeros((classes, rows))
    scores.flat[random.choice(scores.size, 100)] = random.uniform(0.3, 1, 100)
    return write_fixed_detector(folder / "outside.onnx", boxes, scores, size=(640, 640))


def report(title, outcomes):
    """Each one's time over the first's, and the share of boxes that the two have in common."""
    print(f"\n{title}\n  {'':24}       ms      FPS  p99/p50  ratio  agree")
    for name, (ms, tail, found, _) in outcomes.items():
        first = next(iter(outcomes.values()))
        same = agreement(first.found, found, overlap=0.8)
        times = f"{ms:8.3f} {1000 / ms:8.0f} {tail:8.2f} {ms / first.ms:5.2f}x"
        print(f"  {name:24} {times} {'' if same is None else f'{same:6.0%}'}", flush=True)


def main():
    given, material = from_command_line(__doc__, GOALS)
    for name in given.only:
        scenes = material.scenes()
        if name in FRAMES:
            scenes = {
                FRAMES[name]: [cv2.resize(frame, FRAMES[name]) for frame in scenes["crowded"]]
            }
        cases = list(product(scenes, (0.25, 0.001)))
        for batch in (1,) if given.quick else (1, 8):
            with closing(Contest(entrants(name, material, given.yolov5), batch)) as contest:
                for scene, score in cases[:1] if given.quick else cases:
                    title = f"{name} (goal: {GOALS[name]}): {scene}, batch {batch}, score {score}"
                    report(title, contest.run(scenes[scene], score))
                for entrant, reason in contest.not_run.items():
                    print(f"  {entrant}: not run ({reason})")


if __name__ == "__main__":
    main()
