"""What an engine needs from the process that loads it."""

from functools import partial

import numpy as np
import pytest

from boxforge import Detector
from boxforge.kernels import tensorrt
from boxforge.recipe import Recipe, Size
from boxforge.runtime.engine import builder
from boxforge.spec import Spec
from tests.emulator.tensorrt import remember
from tests.models import spotted, write_model

pytestmark = pytest.mark.usefixtures("_tensorrt")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_engine_with_one_of_nvidias_plugins_loads(emulator, tmp_path, monkeypatch):
    body = """
        means = RoiAlign (images, region, first)
        rated = Reshape (means, by_class)
        found = Reshape (region, by_row)
    """
    constants = {"region": [[8.0, 8.0, 16.0, 16.0]], "first": [0]}
    constants |= {"by_class": [1, 3, 1], "by_row": [1, 1, 4]}
    spec = Spec("stub", ["red", "green", "blue"], Recipe(Size(64, 96)))
    model = write_model(tmp_path / "pooled.onnx", body, constants, spec)
    # TensorRT-RTX builds RoiAlign only with a GPU.
    monkeypatch.setattr(builder, "compile_plan", partial(remember, b"a plan with ROIAlign_TRT"))
    with Detector(model, backend="tensorrt", precision="fp32") as detector:
        found = detector(spotted((1, 1, 1, 204)))
    assert found.names == ["green"]
    np.testing.assert_allclose(found.scores, [0.8], rtol=1e-5)


@pytest.mark.skipif(tensorrt.module_name() != tensorrt.RTX, reason="needs TensorRT-RTX")
def test_rtx_compiles_once_for_each_batch_size_and_again_if_its_cache_is_bad(
    spots, emulator, cache
):
    def compilations():
        emulator.compilations = 0
        with Detector(spots, backend="tensorrt", batch=2) as detector:
            for count in (1, 2):
                assert all(map(len, detector.batch([spotted((0, 0, 0, 255))] * count)))
        return emulator.compilations

    assert [compilations(), compilations()] == [2, 0]
    (kernels,) = (cache / "rtx").iterdir()
    kernels.write_bytes(b"damaged")
    assert [compilations(), compilations()] == [2, 0]
    kernels.unlink()
    kernels.mkdir()  # so that it can be neither read nor written
    assert compilations() == 2
