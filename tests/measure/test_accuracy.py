import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxforge import Detections, Detector
from boxforge.measure import compare, evaluate
from boxforge.measure.precision import Scene, voc_precision
from tests.cli.run import run
from tests.measure.test_labels import xml_object
from tests.models import spotted, write_spot_detector
from tests.outside import data_file


@pytest.mark.parametrize(
    ("name", "size", "ap", "ap50"),
    [
        ("yolov5n", 640, 30.46, 48.22),
        ("yolo_fastest", 320, 14.20, 29.30),
        ("yolo_fastest_xl", 320, 19.38, 39.40),
    ],
)
def test_eval_gives_the_reference_accuracy(request, name, size, ap, ap50):
    pictures, model = data_file("coco-val"), request.getfixturevalue(name)
    options = ["--images", pictures, "--labels", pictures / "instances.json", "--size", size]
    found = json.loads(run("eval", model, *options, "--precision", "fp32", "--json").out)
    assert (found["ap"] * 100, found["ap50"] * 100) == pytest.approx((ap, ap50), abs=0.2)


def test_three_formats_give_the_ap_that_pycocotools_gives(yolo_fastest, tmp_path):
    folder = data_file("coco-val")
    content = json.loads((folder / "instances.json").read_bytes())
    content["images"] = content["images"][:60]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [
        a for a in content["annotations"] if a["image_id"] in ids and not a["iscrowd"]
    ]
    (tmp_path / "coco.json").write_text(json.dumps(content))
    categories = [category["id"] for category in content["categories"]]
    names = [category["name"] for category in content["categories"]]
    for kind in ("voc", "yolo"):
        (tmp_path / kind).mkdir()
    (tmp_path / "yolo/classes.txt").write_text("\n".join(names))

    detector, results, paths = Detector(yolo_fastest, backend="onnxruntime"), [], []
    for image in content["images"]:
        paths.append(path := folder / "images" / image["file_name"])
        objects, rows, sides = [], [], [image["width"], image["height"]] * 2
        for entry in (a for a in content["annotations"] if a["image_id"] == image["id"]):
            (x, y, w, h), index = entry["bbox"], categories.index(entry["category_id"])
            objects.append(xml_object(names[index], x + 1, y + 1, x + w, y + h))
            rows.append(
                " ".join(map(str, [index, *np.divide([x + w / 2, y + h / 2, w, h], sides)]))
            )
        (tmp_path / "voc" / f"{path.stem}.xml").write_text(
            f"<annotation>{''.join(objects)}</annotation>"
        )
        (tmp_path / "yolo" / f"{path.stem}.txt").write_text("\n".join(rows))
        for (x1, y1, x2, y2), score, index, _ in detector(path, score=0.005):
            box = [x1, y1, x2 - x1, y2 - y1]
            results.append(
                {
                    "image_id": image["id"],
                    "category_id": categories[index],
                    "bbox": box,
                    "score": score,
                }
            )
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(tmp_path / "coco.json")
        theirs = COCOeval(truth, truth.loadRes(results), "bbox")
        for step in (theirs.evaluate, theirs.accumulate, theirs.summarize):
            step()

    coco, voc, yolo = (
        evaluate(detector, paths, tmp_path / name) for name in ("coco.json", "voc", "yolo")
    )
    ours = (coco.ap, coco.ap50, coco.ap75, coco.ap_small, coco.ap_medium, coco.ap_large)
    assert ours == pytest.approx(theirs.stats[:6], abs=1e-6)
    assert (voc.ap, yolo.ap) == pytest.approx((coco.ap, coco.ap), abs=1e-6)


def test_voc_counts_a_repeat_as_false_and_a_difficult_object_not_at_all():
    objects = np.float32([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [60, 0, 69, 9]])
    boxes = objects[[0, 3, 0, 1]]  # a hit, the difficult one, a repeat, a hit; one is missed
    found = Detections(
        boxes, np.float32([0.9, 0.8, 0.7, 0.6]), np.zeros(4, np.int32), ("a",), 99, 99
    )
    scene = Scene(objects, np.zeros(4, np.int32), np.arange(4) == 3, np.full(4, 81), found)
    # Precision is 1 up to a recall of 1/3, and 2/3 up to 2/3.
    assert voc_precision([scene])[0] == pytest.approx(((4 + 3 * 2 / 3) / 11, (1 + 2 / 3) / 3))


def test_two_models_are_compared_without_labels(spots, tmp_path):
    fainter = write_spot_detector(tmp_path / "fainter.onnx", gain=0.8)
    pictures = [spotted((0, 0, 0, 255), (2, 2, 0, 153)), spotted()]
    tested, reference = (Detector(model, backend="onnxruntime") for model in (fainter, spots))
    found = compare(tested, reference, pictures, score=0.25)
    assert [vars(tally) for tally in found.tallies] == [
        {"score": 0.25, "kept": 2, "lost": 0, "gained": 0},
        {"score": 0.5, "kept": 1, "lost": 1, "gained": 0},
    ]
    assert (found.ap, found.mean_iou, found.score_drift) == pytest.approx((1, 1, -0.16), abs=1e-4)
    assert compare(reference, tested, pictures).tallies[0].gained == 1
