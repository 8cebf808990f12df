"""What can be shown of a Jetson without one."""

import json
import platform
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
from packaging.requirements import Requirement

from boxforge import Detector, build_engine
from boxforge.doctor import installed
from boxforge.errors import ModelError, UnavailableError
from boxforge.kernels import compiler, cuda
from boxforge.measure import power
from boxforge.runtime.engine import builder
from tests.cli.run import run
from tests.models import spotted


@pytest.fixture
def _jetson(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.148-tegra")


def requirements(extra, python):
    """What pip would install on the board for one of our extras."""
    import tomllib

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    board = {"platform_release": "5.15.148-tegra", "python_version": python}
    for each in map(Requirement, project["dependencies"] + project["optional-dependencies"][extra]):
        if each.marker and not each.marker.evaluate(board):
            continue
        if each.name != "boxforge":
            yield f"{each.name}{each.specifier}"
        else:
            yield from requirements(*each.extras, python)


needs_full_environment = pytest.mark.skipif(
    not find_spec("torch") or not find_spec("tomllib"), reason="the full environment runs it"
)


@needs_full_environment
@pytest.mark.parametrize("extra", ["cuda", "tensorrt", "pycuda"])
def test_there_every_gpu_extra_takes_jetpacks_cuda(extra):
    others = set(requirements(extra, "3.10")) ^ set(requirements("jetson", "3.10"))
    assert {Requirement(each).name for each in others} <= {"pycuda"}


@pytest.mark.usefixtures("_jetson")
def test_there_missing_bindings_fail_doctor_with_the_jetson_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(cuda, "driver", cuda.driver.__wrapped__)
    monkeypatch.setattr(cuda, "_open_device", cuda._open_device.__wrapped__)
    monkeypatch.setattr(installed, "_version", lambda name: None)
    said = run("doctor", status=1).out
    assert re.search(r"FAILED  GPU .*pip install '\.\[jetson\]'", said)
    assert not re.search(r"\[(cuda|export|tensorrt|rtx)\]", said)


@pytest.mark.usefixtures("_jetson")
def test_there_bindings_too_new_for_the_driver_are_to_be_replaced(emulator):
    emulator.do_cuDriverGetVersion = lambda: 12060
    with pytest.raises(UnavailableError, match=r"only for 12\.6\. In the .*\[jetson\]'$"):
        cuda.open_device(0)


@pytest.mark.usefixtures("_jetson")
def test_there_nvrtc_is_to_come_from_jetpack(monkeypatch):
    absent = Mock(side_effect=RuntimeError("libnvrtc.so.12 is missing"))
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcCreateProgram", absent)
    with pytest.raises(UnavailableError, match=r"apt install nvidia-jetpack$"):
        compiler.compile_file("nms.cu", 87)


@needs_full_environment
@pytest.mark.parametrize(("python", "numpy"), [("3.10", "1.23.5"), ("3.12", "1.26.4")])
def test_the_runtime_resolves_there_and_replaces_nothing_of_jetpacks(python, numpy):
    wanted = [f"numpy=={numpy}", *requirements("jetson", python)]
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--only-binary", ":all:"]
    command += ["--python-platform", "aarch64-manylinux_2_35", "--python-version", python]
    resolved = subprocess.check_output(command, input="\n".join(wanted), text=True)
    names = {line.partition("==")[0] for line in resolved.splitlines() if line[0].isalpha()}
    assert {"onnxruntime", "cuda-bindings", "polygraphy"} <= names
    assert not [n for n in names if n.startswith(("torch", "opencv", "tensorrt", "nvidia"))]


@pytest.mark.parametrize(
    ("hidden", "statement"),
    [
        ("cv2", "boxforge.Detector"),
        ("tensorrt", "boxforge.build_engine(sys.argv[1])"),
        ("cv2", "boxforge.cli.main(['detect', sys.argv[1], '0'])"),
        ("cv2", "boxforge.cli.main(['doctor'])"),
    ],
)
def test_a_missing_system_package_is_explained(spots, hidden, statement):
    modules = ["torch", hidden, "tensorrt_rtx"]
    program = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    program += "import platform; platform.release = lambda: '5.15.148-tegra'\n"
    program += f"import boxforge.cli; {statement}"
    result = subprocess.run([sys.executable, "-c", program, spots], capture_output=True, text=True)
    assert result.returncode == 1
    assert "--system-site-packages" in (result.stdout or result.stderr.splitlines()[-1])


@pytest.mark.usefixtures("_tensorrt")
@pytest.mark.parametrize("integrated", [False, True])
def test_the_workspace_shrinks_with_free_memory(spots, emulator, monkeypatch, tmp_path, integrated):
    emulator.integrated, emulator.free_bytes = integrated, 1 << (20 if integrated else 30)
    (meminfo := tmp_path / "meminfo").write_text("MemFree: 1024 kB\nMemAvailable: 1048576 kB\n")
    monkeypatch.setattr(cuda, "MEMINFO", meminfo)
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    orders, compile_plan = [], builder.compile_plan
    monkeypatch.setattr(
        builder, "compile_plan", lambda m, o: orders.append(o) or compile_plan(m, o)
    )
    assert build_engine(spots).agreement.matched
    assert [order.workspace for order in orders] == [1 << 29]


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        ({"VDD_IN": 1500, "VDD_CPU_GPU_CV": 700, "VDD_SOC": 300}, 7.5),
        ({"VDD_GPU_SOC": 2000, "VDD_CPU_CV": 400, "VIN_SYS_5V0": 800, "VDDQ_VDD2_1V8AO": 99}, 16),
    ],
    ids=["Orin Nano", "AGX Orin"],
)
def test_bench_reads_the_power_mode_and_the_meter(spots, tmp_path, monkeypatch, rails, watts):
    files = {
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n"
        "# < POWER_MODEL ID=2 NAME=example >\n",
    }
    for index, (name, milliamps) in enumerate(rails.items()):
        chip, n = f"sys/bus/i2c/drivers/ina3221/1-004{index // 3}/hwmon/hwmon1", index % 3 + 1
        files |= {f"{chip}/in{n}_label": name, f"{chip}/in{n}_input": 5000}
        files[f"{chip}/curr{n}_input"] = milliamps
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(power, "ROOT", tmp_path)
    report = json.loads(run("bench", spots, "--runs", 5, "--json").out)
    assert (report["conditions"]["power_mode"], report["watts"]) == ("MAXN_SUPER", watts)
    assert report["millijoules_per_frame"] == pytest.approx(1000 * watts / report["fps"])
    assert "mJ a frame" in run("bench", spots, "--runs", 5).out


@pytest.mark.usefixtures("_tensorrt")
def test_no_engine_runs_in_a_power_mode_with_less_of_the_gpu_than_built_it(
    spots, emulator, tmp_path, monkeypatch
):
    def switch_to(multiprocessors):
        emulator.multiprocessors = multiprocessors
        cuda._open_device.cache_clear()

    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    switch_to(16)
    large = build_engine(spots, tmp_path / "large.engine").path
    switch_to(6)
    with pytest.raises(ModelError, match=r"16 multiprocessors, and this GPU has 6.*boxforge build"):
        Detector(large)
    small = build_engine(spots, tmp_path / "small.engine")
    assert not small.cached
    switch_to(16)
    assert build_engine(spots).cached
    with Detector(small.path) as detector:
        assert detector(spotted((0, 0, 0, 255))).names == ["red"]
