"""What leaves boxforge: the raw graph, and detections in others' forms."""

from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest

from boxforge import Detector
from boxforge.errors import ModelError, OptionError
from tests.cli.run import run
from tests.models import spotted

FRAME = spotted((1, 2, 0, 255), (7, 11, 2, 204))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_raw_graph_is_plain_onnx_with_the_stated_tensors(spots, tmp_path, precision):
    path = tmp_path / "raw.onnx"
    printed = run("export", spots, "--raw", "--precision", precision, "--batch", 4, "-o", path).out
    assert "images[batch,3,64,96]" in printed
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert not model.functions
    assert {node.domain for node in model.graph.node} == {""}
    images = np.float32([FRAME[..., ::-1].transpose(2, 0, 1)] * 3) / 255
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    boxes, scores = session.run(["boxes", "scores"], {"images": images})
    assert boxes[2, scores[2, 0].argmax()].tolist() == [16, 8, 24, 16]
    with pytest.raises(ModelError, match="raw graph"):
        Detector(path)


def test_a_checkpoint_goes_to_the_raw_graph_in_one_command(tiny_weights, tmp_path):
    assert "scores[1,3,240]" in run("export", tiny_weights, "--raw", "-o", tmp_path / "r.onnx").out


def test_coco_results_take_the_datasets_own_ids(spots):
    found = Detector(spots, device="cpu", precision="fp32")(FRAME)
    rows = found.to_coco(42, {"blue": 90, "red": 7})
    assert [(row["category_id"], row["bbox"]) for row in rows] == [
        (7, [16, 8, 8, 8]),
        (90, [88, 56, 8, 8]),
    ]
    assert (rows[1]["image_id"], rows[1]["score"]) == (42, pytest.approx(0.8))
    with pytest.raises(OptionError, match="no id for blue"):
        found.to_coco(42, {"red": 7})


@pytest.mark.skipif(not find_spec("torch"), reason="the full environment runs it")
def test_supervision_takes_them(spots):
    detector = Detector(spots, device="cpu")
    theirs = detector(FRAME).to_supervision()
    assert theirs[theirs.confidence < 0.9].xyxy.tolist() == [[88, 56, 96, 64]]
    assert (theirs.class_id.tolist(), list(theirs["class_name"])) == ([0, 2], ["red", "blue"])
    assert len(detector(spotted()).to_supervision()) == 0
