"""JetPack 6's ONNX Runtime, for aarch64, under QEMU and with the system files of an Orin."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.outside import missing

CHECKOUT = Path(__file__).parents[1]
ARM = CHECKOUT / "build/arm"

MODEL = """<ir_version: 9, opset_import: ["": 19]>
square (float[3, 3] matrix) => (float[3, 3] product) { product = MatMul (matrix, matrix) }"""
PROGRAM = """
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession("square.onnx", options)
print(session.run(None, {"matrix": numpy.arange(9, dtype="f4").reshape(3, 3)})[0].tolist())
"""


def run_on_orin(root, cores, online, program):
    """QEMU opens a file under `root` in place of the host's file of that name."""
    qemu = shutil.which("qemu-aarch64-static")
    if not qemu or not ARM.exists():
        missing("this needs Debian's qemu-user-static, and .ci/arm-root to have run")
    for folder in ARM.iterdir():
        (root / folder.name).symlink_to(folder)
    spans = [span.split("-") for span in online.split(",")]
    ids = [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]
    lists = {"kernel_max": 255, "online": online}
    lists |= dict.fromkeys(["possible", "present"], f"0-{cores - 1}")
    lists |= {f"cpu{core}/cpufreq/cpuinfo_max_freq": 2201600 for core in range(cores)}
    files = {f"sys/devices/system/cpu/{name}": text for name, text in lists.items()}
    cortex_a78ae = "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd42\n"
    files["proc/cpuinfo"] = "\n".join(f"processor\t: {core}\n{cortex_a78ae}" for core in ids)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    onnx.save(onnx.parser.parse_model(MODEL), root / "square.onnx")
    command = [qemu, "-cpu", "cortex-a76", "-L", root, ARM / "usr/bin/python3", "-c", program]
    environment = {"PYTHONPATH": f"{ARM / 'site'}:{CHECKOUT}"}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_onnxruntime_alone_aborts_on_import_with_cores_offline(tmp_path):
    result = run_on_orin(tmp_path, 12, "0-7", "import onnxruntime")
    assert result.returncode == -signal.SIGABRT
    assert "stl_vector.h" in result.stderr


@pytest.mark.parametrize(
    ("cores", "online"), [(12, "0-7"), (6, "0-3"), (8, "0,2-5"), (12, "0-11")], ids=str
)
def test_after_boxforge_it_runs_whichever_cores_are_online(tmp_path, cores, online):
    result = run_on_orin(tmp_path, cores, online, f"import boxforge{PROGRAM}")
    assert (result.returncode, result.stderr) == (0, "")
    matrix = np.arange(9).reshape(3, 3)
    assert json.loads(result.stdout) == (matrix @ matrix).tolist()
