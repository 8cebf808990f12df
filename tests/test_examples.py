import runpy
from pathlib import Path

import numpy as np
import torch

from boxforge import Detector

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_new_family_exports_and_detects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLES / "new_family.py"))
    found = Detector("points.onnx", backend="onnxruntime")(np.zeros((256, 256, 3), np.uint8))
    assert set(found.names) <= {"rust", "dent"}
    centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    np.testing.assert_allclose(centres[40] % 8, 4, atol=1.5)  # near the middle of a cell
