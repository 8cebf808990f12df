"""Take every model of the zoo through every step, and write the table in docs/models.md.

python -m tests.support [NAME...]      (with names, it only prints their rows)
"""

import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADER = """\
| Model | Weights | Same boxes as | FP16 engine | FP16 check | INT8 engine |
|---|--:|---|--:|--:|--:|
"""


def alone(function, *arguments):
    """In a new process, so that its memory is given back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_source(name, folder):
    from tests.zoo import ZOO

    return ZOO[name].write(folder)


def export(source, options, folder):
    from tests import zoo

    return zoo.export(source, options, folder)


def prove(name, source, options, model):
    import pytest

    from boxforge.kernels import cuda
    from tests import emulator, zoo

    member, oracle = zoo.ZOO[name], "Its source"
    if member.oracle:
        oracle = f"{member.oracle} ({zoo.assert_matches_oracle(member, source, options, model)})"
    if not cuda.has_gpu():
        emulator.install(pytest.MonkeyPatch())
    built, agreement = zoo.run_on_device(model)
    share = min(each.matched / each.compared for each in (built.agreement, agreement))
    half, int8 = (
        len(b.engine.plan) / 1e6 for b in (built, zoo.build_in_int8(model, model.parent)[1])
    )
    return f"{oracle} | {half:.0f} MB | {share:.0%} | {int8:.0f} MB"


def row(name):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BOXFORGE_CACHE"] = folder
        source, options = alone(write_source, name, Path(folder))
        model = alone(export, source, options, Path(folder))
        measured = f"{model.stat().st_size / 4e6:.1f} M"
        line = f"| `{name}` | {measured} | {alone(prove, name, source, options, model)} |\n"
    print(line, end="", flush=True)
    return line


if __name__ == "__main__":
    from tests.zoo import ZOO

    table = HEADER + "".join(map(row, sys.argv[1:] or ZOO))
    if not sys.argv[1:]:
        PAGE.write_text(re.sub(r"(?m)^\| Model \| Weights .*\n(\|.*\n)*", table, PAGE.read_text()))
