import json

import pytest

from boxforge.doctor import engines, installed, models
from boxforge.errors import BuildError
from boxforge.graph.edit import constant_of
from boxforge.kernels import cuda
from boxforge.kernels.roi import RoiPool
from boxforge.runtime.engine import builder
from tests.cli.run import run


def findings(status=0):
    return {each["topic"]: each for each in json.loads(run("doctor", "--json", status=status).out)}


@pytest.mark.usefixtures("_tensorrt")
def test_on_a_gpu_it_proves_every_kernel_and_both_precisions(gpu):
    found = findings()
    assert gpu.name in found["GPU"]["text"]
    assert found["RoIPool"]["text"].startswith("exactly as on the CPU; in FP16")
    for topic in ("preprocessing", "NMS", "proposals", "RoIAlign", "warp"):
        assert found[topic]["state"] == "ok"
    for topic in ("tensorrt, fp16", "tensorrt, int8"):
        assert "on 2 pictures agree" in found[topic]["text"]
        assert "on 2 pictures agree" in found[f"{topic}, YOLO"]["text"]


@pytest.mark.usefixtures("_tensorrt", "gpu")
def test_a_wrong_kernel_fails_alone_and_in_its_engine(monkeypatch):
    monkeypatch.setattr(RoiPool, "_levels", lambda self: [(self.scale / 8, 0.0)])
    failed = {topic for topic, each in findings(status=1).items() if each["state"] == "FAILED"}
    assert {"RoIPool", "tensorrt, fp16"} <= failed
    assert "RoIAlign" not in failed


@pytest.mark.skipif(cuda.has_gpu(), reason="this is about machines with no GPU")
def test_without_a_gpu_it_says_so_and_succeeds():
    assert "absent  GPU" in run("doctor").out


def test_wheels_that_overwrite_one_another_are_named(monkeypatch):
    real = installed._version
    monkeypatch.setattr(installed, "_version", lambda n: "1" if n == "opencv-python" else real(n))
    assert "pip uninstall opencv-python opencv-python-headless" in run("doctor", status=1).out


@pytest.mark.usefixtures("_tensorrt")
def test_int8_builds_where_tensorrt_refuses_fp16_scales_in_a_real_models_patterns(
    gpu, monkeypatch, tmp_path
):
    """On Orin the fault is in the kernel that dequantizes for an operator without weights."""
    compile_plan, attempts = builder.compile_plan, []

    def as_on_orin(model, order):
        pairs = [node for node in model.graph if node.op_type.endswith("uantizeLinear")]
        neighbours = {
            n.op_type for pair in pairs for n in (*pair.predecessors(), *pair.successors())
        }
        scales = {constant_of(pair.inputs[1]).dtype.name for pair in pairs}
        attempts.append((scales, neighbours))
        if "float16" in scales and "Add" in neighbours:
            raise BuildError("Could not infer output types for operation: dequantize")
        return compile_plan(model, order)

    monkeypatch.setattr(builder, "compile_plan", as_on_orin)
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    assert engines._run(tmp_path, models.yolo, "tensorrt", "int8", gpu).matched
    assert [scales for scales, _ in attempts] == [{"float16"}, {"float32"}]
    assert attempts[0][1] >= {"Mul", "Add", "Concat", "Conv"}
