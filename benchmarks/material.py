"""The models and frames of the contests. Each file is made once, in a working folder."""

import argparse
import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import cv2
import torch

from boxforge.calib import calibrate
from boxforge.export import export_model, named
from boxforge.export.family import Request
from tests.oracles import rcnn, ultralytics

RCNNS = {
    "Faster R-CNN MobileNet-320": "fasterrcnn_mobilenet_v3_large_320_fpn",
    "Faster R-CNN R50": "fasterrcnn_resnet50_fpn",
}
DARKNETS = {"Yolo-Fastest": "yolo-fastest-1.1", "Yolo-Fastest xl": "yolo-fastest-1.1-xl"}
TRAINED = ("yolov5n", *DARKNETS)
PAPERS = {"YOLOv1": "yolov1", "Fast YOLO": "fast-yolo"}


class Material:
    def __init__(self, data, work):
        self.data, self.work = data, work
        self.calibration = sorted((data / "coco-calib").rglob("*.jpg"))
        work.mkdir(parents=True, exist_ok=True)

    def source(self, name):
        if name == "yolov5n":
            return self.data / "weights/yolov5n.pt"
        if name in DARKNETS:
            return self.data / f"weights/{DARKNETS[name]}.weights"
        path = self._file(name, ".pt")
        if path.exists():
            return path
        if name in RCNNS:
            return rcnn.write_checkpoint(RCNNS[name], path)
        if name in PAPERS:
            torch.save(named.load(Request(None, arch=PAPERS[name])).network.state_dict(), path)
            return path
        # A few dozen cells pass 0.25 in a busy photograph. Unlike a trained one's, all pass 0.001.
        return ultralytics.write_checkpoint(name.lower(), path, class_logit=-7.3)

    def model(self, name):
        if not (path := self._file(name, ".onnx")).exists():
            settings = {"eps": 1e-5} if "R50" in name else {}  # its batch norm is not frozen
            export_model(
                self.source(name), path, arch=(RCNNS | PAPERS).get(name), settings=settings
            )
        return path

    def calibrated(self, name):
        """To the default budget if it is trained. Otherwise AP means nothing, and all is INT8."""
        if not (path := self._file(name, ".int8.onnx")).exists():
            if name == "yolov5n":
                calibrate(self.model(name), self.calibration, path, target="cpu")
            else:
                quickly = {"max_drop": 100, "method": "mse", "target": "cpu"}
                calibrate(self.model(name), self.calibration[:6], path, **quickly)
        return path

    def dataset(self):
        """A data.yaml of 32 unlabelled pictures, for Ultralytics to calibrate on."""
        (folder := self.work / "dataset" / "images").mkdir(parents=True, exist_ok=True)
        for picture in self.calibration[:32]:
            shutil.copy(picture, folder)
        fields = {"train": str(folder), "val": str(folder), "nc": 80}
        (path := folder.with_name("data.yaml")).write_text(json.dumps(fields))
        return str(path)

    def scenes(self):
        """Eight frames each. COCO's are those with the fewest and the most objects."""
        labels = json.loads((self.data / "coco-val/instances.json").read_text())
        counts = Counter(each["image_id"] for each in labels["annotations"])
        ranked = sorted(labels["images"], key=lambda image: counts[image["id"]] or 2)
        files = {path.name: path for path in (self.data / "coco-val").rglob("*.jpg")}
        sparse, crowded = (
            [cv2.imread(str(files[image["file_name"]])) for image in part]
            for part in (ranked[:8], ranked[-8:])
        )
        capture = cv2.VideoCapture(str(self.data / "video/car-detection.mp4"))
        video = islice((capture.read()[1] for _ in range(377)), 60, 380, 40)
        full_hd = [cv2.resize(frame, (1920, 1080)) for frame in video]
        return {"sparse": sparse, "crowded": crowded, "1080p": full_hd}

    def _file(self, name, suffix):
        (folder := self.work / name.replace(" ", "-")).mkdir(exist_ok=True)
        return folder / f"model{suffix}"


def from_command_line(description, models, flags=None):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--yolov5", metavar="CHECKOUT")
    parser.add_argument("--only", nargs="+", choices=models, default=models, metavar="MODEL")
    parser.add_argument("--quick", action="store_true", help="one case for each model")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    for flag, meaning in (flags or {}).items():
        parser.add_argument(flag, action="store_true", help=meaning)
    given = parser.parse_args()
    return given, Material(given.data.resolve(), given.work.resolve())
