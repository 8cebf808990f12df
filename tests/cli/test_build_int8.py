import pytest

from boxforge.kernels import tensorrt
from tests.cli.run import run
from tests.models import write_probes


@pytest.mark.skipif(tensorrt.module_name() != tensorrt.RTX, reason="needs TensorRT-RTX")
def test_a_build_on_rtx_says_that_int8_will_probably_be_slower(tiny, tmp_path):
    command = "build", tiny, "--sm", 89, "-o", tmp_path / "a.engine"
    images = write_probes(tmp_path / "images", 8)
    int8 = run(*command, "--precision", "int8", "--images", images, "--max-drop", 100)
    assert "will probably be slower" in int8.err
    assert "expect FP16 to be faster" in int8.out
    assert "slower" not in run(*command).err
