import json

import pytest

from boxforge.errors import ModelError, OptionError
from boxforge.recipe import Recipe, Size
from boxforge.spec import Spec, Thresholds

SPEC = Spec(
    "f", ("猫", 'a "b"'), Recipe(Size(32, 64), mean=(1, 2, 3)), Thresholds(0.1, agnostic=True)
)


def test_a_spec_survives_its_metadata():
    assert Spec.from_metadata(SPEC.to_metadata(), "m.onnx") == SPEC


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(ModelError, match=r"format version 2.*Upgrade"):
        Spec.from_dict({"format": 2}, "m.onnx")


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "null", '{"format": 1}', json.dumps({**SPEC.to_dict(), "recipe": {"size": 0}})],
)
def test_a_damaged_spec_is_named(text):
    with pytest.raises(ModelError, match=r"m\.onnx is damaged"):
        Spec.from_metadata({"boxforge": text}, "m.onnx")


@pytest.mark.parametrize(
    "given",
    [{"score": 25}, {"score": float("nan")}, {"iou": -0.1}, {"iou": "1"}, {"max_detections": 0}],
)
def test_thresholds_out_of_range_are_refused(given):
    with pytest.raises(OptionError, match=next(iter(given))):
        Thresholds(**given)
