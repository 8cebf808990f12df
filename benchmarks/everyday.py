"""Everything else that a user waits for, with yolov5n: `python -m benchmarks.everyday DATA`."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2

from benchmarks import keep_peers_offline
from benchmarks.material import Material
from boxforge import Detector, draw


def seconds(call, runs=1):
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def command(*arguments, runs=1):
    words = [sys.executable, "-m", "boxforge", *map(str, arguments)]
    return seconds(lambda: subprocess.run(words, check=True, capture_output=True), runs)


def exports(checkpoint, folder):
    """Each in a new process, in turns. Ours includes its check, and theirs checks nothing."""
    copy = shutil.copy(checkpoint, folder / "theirs.pt")
    program = f"from ultralytics import YOLO; YOLO({str(copy)!r}).export(format='onnx')"

    def theirs():
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)

    pairs = [(command("export", copy, "-o", folder / "m.onnx"), seconds(theirs)) for _ in range(3)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    return f"{own:.1f} s against {other:.1f} s: {own / other:.2f} times as long"


def repeated(source, folder, count):
    """`coco-val` over and over, as links, with its labels."""
    labels, pictures = json.loads((source / "instances.json").read_text()), []
    files, annotations = {path.name: path for path in source.rglob("*.jpg")}, []
    for number in range(count):
        image = labels["images"][number % len(labels["images"])]
        (folder / f"{number}.jpg").symlink_to(files[image["file_name"]])
        pictures.append(image | {"id": number, "file_name": f"{number}.jpg"})
        own = (each for each in labels["annotations"] if each["image_id"] == image["id"])
        annotations += [each | {"image_id": number} for each in own]
    (path := folder / "labels.json").write_text(
        json.dumps(labels | {"images": pictures, "annotations": annotations})
    )
    return path


def streaming(model, video, threads):
    capture, frames = cv2.VideoCapture(str(video)), []
    decoding = seconds(lambda: frames.extend(capture.read()[1] for _ in range(377)))
    with Detector(model, threads=threads) as detector:
        pairs = [
            (
                seconds(lambda: detector.batch(frames)),
                seconds(lambda: sum(1 for _ in detector.stream(video))),
            )
            for _ in range(3)
        ]
    share = statistics.median(max(alone, decoding) / streamed for alone, streamed in pairs)
    return (
        f"{377 / pairs[-1][1]:.0f} FPS, {share:.0%} of the slower of decoding and detecting alone"
    )


def measurements(material, folder):
    data, model = material.data, material.model("yolov5n")
    dog, photos = data / "darknet/data/dog.jpg", data / "coco-val"
    yield "--help", command("--help", runs=5)
    yield "export", command("export", material.source("yolov5n"), "-o", folder / "m.onnx")
    yield "export YOLOv8s, beside Ultralytics", exports(material.source("YOLOv8s"), folder)
    calibrating = "calibrate", model, "--images", data / "coco-calib", "-o", folder / "m.onnx"
    yield "calibrate, 128 images", command(*calibrating)
    yield "detect, one picture", command("detect", model, dog, runs=5)
    yield "detect, 206 pictures", command("detect", model, photos, "--json")
    yield "the same with --save", command("detect", model, photos, "--save", folder / "drawn")
    video = data / "video/car-detection.mp4"
    yield "detect, 377 frames with --save", command("detect", model, video, "--save", folder)
    (many := folder / "many").mkdir()
    labels = repeated(photos, many, 5000)
    yield "eval, 5,000 pictures", command("eval", model, "--images", many, "--labels", labels)
    with Detector(model) as detector:
        for name, size in {"1080p": (1920, 1080), "4K": (3840, 2160)}.items():
            frame = cv2.resize(cv2.imread(str(dog)), size)
            yield f"a {name} frame", seconds(lambda frame=frame: detector(frame), 30)
        for score in (0.25, 0.001):
            found = detector(frame, score=score)
            yield (
                f"drawing {len(found)} boxes on it",
                seconds(lambda found=found: draw(frame, found), 9),
            )
    for name in ("yolov5n", "Yolo-Fastest"):
        for threads in (None, 1):
            yield (
                f"stream, {name}, {threads or 'all'} threads",
                streaming(material.model(name), video, threads),
            )


def main(data, work="build/benchmarks"):
    keep_peers_offline()
    with tempfile.TemporaryDirectory() as folder:
        material = Material(Path(data).resolve(), Path(work).resolve())
        for name, result in measurements(material, Path(folder)):
            print(
                f"{name:40}", result if isinstance(result, str) else f"{result:.3g} s", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
