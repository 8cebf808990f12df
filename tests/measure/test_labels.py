"""Labels as people have them, scored with the spot detector, whose boxes are known."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from boxforge import Detector
from boxforge.errors import LabelError
from boxforge.measure import evaluate
from boxforge.measure.labels import read_labels
from tests.models import spotted

NAMES = ("red", "grün", "blue")
SPOTS = {"a": [(0, 0, 0, 255), (3, 4, 2, 230)], "b": [(7, 11, 1, 240)], "empty": []}


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for stem, spots in SPOTS.items():
        cv2.imwrite(str(folder / f"{stem}.png"), spotted(*spots, scale=5))  # cells of 40 px
    return folder


@pytest.fixture
def detector(spots):
    return Detector(spots, backend="onnxruntime")


def write_coco(path, names=NAMES):
    ids = [7, 1, 90]
    annotations = [
        {"image_id": image, "category_id": ids[c], "bbox": [40 * column, 40 * row, 40, 40]}
        for image, spots in enumerate(SPOTS.values())
        for row, column, c, _ in spots
    ]
    content = {
        "images": [{"id": i, "file_name": f"C:\\set\\{stem}.png"} for i, stem in enumerate(SPOTS)],
        "categories": [{"id": i, "name": name} for i, name in zip(ids, names, strict=True)],
        "annotations": [entry | {"id": index} for index, entry in enumerate(annotations)],
    }
    path.write_bytes(json.dumps(content, ensure_ascii=False).encode("utf-8-sig"))
    return path


def xml_object(name, *edges, more=""):
    box = "".join(
        f"<{t}>{e}</{t}>" for t, e in zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
    )
    return f"<object>{more}<name>{name}</name><bndbox>{box}</bndbox></object>"


def write_voc(folder, first=1):
    folder.mkdir()
    for stem, spots in SPOTS.items():
        objects = (
            xml_object(NAMES[c], 40 * x + first, 40 * y + first, 40 * x + 40, 40 * y + 40)
            for y, x, c, _ in spots
        )
        text = f"<annotation><size><width>0</width></size>{''.join(objects)}</annotation>"
        (folder / f"{stem}.xml").write_text(text, "utf-8")
    return folder


def write_yolo(folder, order=(2, 0, 1)):
    folder.mkdir()
    (folder / "classes.txt").write_bytes("\r\n".join(NAMES[c] for c in order).encode("utf-8-sig"))
    for stem, spots in SPOTS.items():
        rows = (
            f"{order.index(c)}\t{(x + 0.5) / 12} {(y + 0.5) / 8} {1 / 12} {1 / 8}"
            for y, x, c, _ in spots
        )
        (folder / f"{stem}.txt").write_bytes("\r\n\r\n".join(rows).encode("utf-8-sig"))
    return folder


def test_the_truth_scores_1_in_every_format(detector, images, tmp_path):
    write_yolo(tmp_path / "labels")
    (yaml := tmp_path / "data.yaml").write_text(
        "val: ../images\nnames: {1: red, 0: blue, 2: grün}", "utf-8"
    )
    for pictures, labels in [
        (images, write_coco(tmp_path / "coco.json")),
        (images, write_voc(tmp_path / "voc")),
        (images, write_voc(tmp_path / "voc from 0", first=0)),
        (images, tmp_path / "labels"),
        (None, yaml),
    ]:
        found = evaluate(detector, pictures, labels)
        scores = (found.ap, found.ap_medium, found.voc_map_11_point, found.voc_map_all_point)
        assert scores == pytest.approx((1, 1, 1, 1)), labels
        assert (found.pictures, found.objects, found.ap_large) == (3, 3, None)
        assert list(found.by_class) == list(NAMES)


def test_no_detections_score_0(detector, images, tmp_path):
    found = evaluate(detector, images, write_coco(tmp_path / "coco.json"), score=1)
    assert (found.ap, found.ap50, found.voc_map_11_point, found.voc_map_all_point) == (0, 0, 0, 0)


def test_classes_are_matched_by_name_or_by_a_map(detector, images, tmp_path):
    labels = write_coco(tmp_path / "coco.json", ["RED", "vert", "Blue"])
    assert evaluate(detector, images, labels).unknown_classes == ["vert"]
    found = evaluate(detector, images, labels, rename={"vert": "grün"})
    assert (found.ap, found.objects) == (pytest.approx(1), 3)
    with pytest.raises(LabelError, match="no class in common"):
        evaluate(detector, images, write_coco(tmp_path / "coco.json", "xyz"))


def test_a_phone_photo_is_scored_upright(detector, images, tmp_path):
    for path in images.iterdir():
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.open(path).rotate(90, expand=True).save(path, exif=exif)
    assert evaluate(detector, images, write_yolo(tmp_path / "labels")).ap == pytest.approx(1)


def only_picture(labels, images):
    return read_labels(labels, images / "a.png", NAMES)[0].in_pixels(480, 320)


@pytest.mark.parametrize(
    ("row", "box", "clipped"),
    [
        ("2 0.5 0.5 1.002 0.5", (0, 80, 480, 240), 1),
        ("2.0 .5 .5 .5 .5  # checked", (120, 80, 360, 240), 0),
        ("blue 0.5 0.5 0.5 0.5", (120, 80, 360, 240), 0),
        ("2 0.25 0.25 0.75 0.5 0.5 0.75", (120, 80, 360, 240), 0),
    ],
)
def test_odd_rows_of_yolo_text_are_understood(images, row, box, clipped):
    (images / "a.txt").write_text(row)
    (label,), count = only_picture(images, images)
    assert (label.name, label.box, count) == ("blue", pytest.approx(box), clipped)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 240 160 40 40", "not pixels"),
        ("3 .5 .5 .1 .1", "no class 3"),
        ("cat .5 .5 .1 .1", "expected a class"),
        ("0 .5 .5 .1 .1 .9", "not 5 numbers"),
        ("0 .9 .5 .9 .1", "lies outside"),
        ("0 nan .5 .1 .1", "fractions"),
    ],
)
def test_a_gross_error_names_its_file_and_line(images, row, message):
    (images / "a.txt").write_text(f"0 .5 .5 .1 .1\n{row}")
    with pytest.raises(LabelError, match=rf"a\.txt, line 2.*{message}"):
        only_picture(images, images)


def test_an_empty_or_missing_text_file_is_background(images, caplog):
    (images / "a.txt").write_text("0 .5 .5 .1 .1")
    (images / "b.txt").touch()
    assert [len(each.labels) for each in read_labels(images, images, NAMES)] == [1, 0, 0]
    assert "1 pictures have no label file" in caplog.text


def test_voc_takes_fractions_and_difficult_and_leaves_out_parts(images):
    hand = xml_object("hand", 5, 5, 9, 9).replace("object>", "part>")
    objects = xml_object("red", 45.7, 2, 60, 30, more=hand) + xml_object(
        "blue", 1, 1, 9, 9, more="<difficult>1</difficult>"
    )
    (images / "a.xml").write_text(f"<annotation>{objects}</annotation>")
    labels, _ = only_picture(images, images)
    assert [(label.name, label.ignored) for label in labels] == [("red", False), ("blue", True)]
    np.testing.assert_allclose(labels[0].box, (44.7, 1, 60, 30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", "<annotation>", "not XML"),
        ("a.xml", f"<a>{xml_object('red', 1, 1, 'x', 9)}</a>", "object 1"),
        ("l.json", "[]", "not COCO JSON"),
        ("l.yaml", "nc: 3", "list of `names`"),
        ("other.txt", "0 .5 .5 .1 .1", "Do their names match"),
    ],
)
def test_labels_that_cannot_be_used_say_why(images, name, text, message):
    (images / name).write_text(text)
    with pytest.raises(LabelError, match=message):
        read_labels(images / name if name[0] == "l" else images, images, NAMES)


def test_a_picture_takes_the_labels_of_its_own_split(detector, images, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "labels").mkdir()
    test = images.rename(tmp_path / "pictures/test")
    write_yolo(tmp_path / "labels/test", order=(0, 1, 2))
    write_yolo(tmp_path / "labels/train")
    assert evaluate(detector, test, tmp_path / "labels").ap == pytest.approx(1)
    with pytest.raises(LabelError, match="narrower folder"):
        evaluate(detector, test.rename(tmp_path / "pictures/other"), tmp_path / "labels")


def test_labels_made_at_another_size_are_refused(detector, images, tmp_path):
    content = json.loads(write_coco(path := tmp_path / "coco.json").read_bytes())
    for image in content["images"]:
        image.update(width=240, height=160)
    path.write_text(json.dumps(content))
    with pytest.raises(LabelError, match=r"another size: a\.png is 480 by 320"):
        evaluate(detector, images, path)
