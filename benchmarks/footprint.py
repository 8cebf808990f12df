"""What embedding costs, beside Ultralytics, with YOLO11n: `python -m benchmarks.footprint DATA`.

Size is that of each one's installed files, with its dependencies'. The rest is the median of five
new processes.
"""

import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import keep_peers_offline
from benchmarks.material import Material

PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def closure(name, extras=(), found=None):
    found = {} if found is None else found
    distribution = found.setdefault(canonicalize_name(name), metadata.distribution(name))
    for each in map(Requirement, distribution.requires or ()):
        wanted = not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras))
        if wanted and (each.extras or canonicalize_name(each.name) not in found):
            closure(each.name, each.extras, found)
    return found


def megabytes(distributions, bytecode=True):
    files = (file.locate() for each in distributions for file in each.files)
    return (
        sum(
            file.stat().st_size
            for file in files
            if file.is_file() and (bytecode or file.suffix != ".pyc")
        )
        / 1e6
    )


def run(program):
    """Seconds, and peak resident megabytes."""
    results = []
    for _ in range(6):
        started = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", f"{program}; {PEAK}"], text=True)
        results.append((time.perf_counter() - started, int(printed.split()[-1]) / 1000))
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def main(data, work="build/benchmarks"):
    keep_peers_offline()
    material = Material(Path(data).resolve(), Path(work).resolve())
    picture = repr(str(material.data / "darknet/data/dog.jpg"))
    model, source = (repr(str(get("YOLO11n"))) for get in (material.model, material.source))
    ours = "from boxforge import Detector"
    for name, imported, used in [
        ("boxforge", ours, f"Detector({model}, backend='onnxruntime')({picture})"),
        ("openvino", ours, f"Detector({model})({picture})"),  # on disk, the extra alone
        (
            "ultralytics-opencv-headless",
            "from ultralytics import YOLO",
            f"YOLO({source})({picture})",
        ),
    ]:
        installed = closure(name)
        cuda = [
            each for key, each in installed.items() if key.startswith(("nvidia", "cuda", "triton"))
        ]
        (importing, _), (starting, memory) = run(imported), run(f"{imported}; {used}")
        whole, lean = (megabytes(installed.values(), bytecode) for bytecode in (True, False))
        print(
            f"{name}: {whole:.0f} MB on disk, {lean:.0f} less bytecode, {megabytes(cuda):.0f} CUDA"
        )
        print(
            f"  import {importing:.2f} s, to first boxes {starting:.2f} s, {memory:.0f} MB resident"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
