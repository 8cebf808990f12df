"""boxforge beside its peers on the CPU, from a decoded frame to boxes.

    python -m benchmarks.cpu DATA [--yolov5 CHECKOUT] [--only MODEL...] [--quick] [--avx2]

The peers need `pip install '.[peers]'`, and YOLOv5's rows a checkout of ultralytics/yolov5.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext
from statistics import geometric_mean, mode
from typing import NamedTuple

from benchmarks import entrants
from benchmarks.contest import Contest, agreement
from benchmarks.material import TRAINED, from_command_line
from benchmarks.plot import plot

HEADER = """\
| Model | boxforge | ms | Peer | ms | Ratio | Target | Same size | Agree |
|---|---|--:|---|--:|--:|--:|--:|--:|"""
# ONNX Runtime has no such variable, so neither its peers nor our backend on it can take part.
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-ICL",
}
AVX2_TARGET = 1.6


class Case(NamedTuple):
    scene: str
    batch: int = 1
    score: float = 0.25
    busy: bool = False

    @property
    def table(self):
        """The extra table that it belongs to, if any."""
        if self.busy:
            return "Defaults, while another process keeps one core busy"
        return "Defaults, at score 0.001" if self.score < 0.25 else None


def cases(model, scenes, quick):
    if quick:
        return [Case("crowded")]
    batches = (1,) if "R50" in model else (1, 8)
    usual = [Case(scene, batch) for batch in batches for scene in scenes]
    return [*usual, Case("crowded", score=0.001), Case("crowded", busy=True)]


@contextmanager
def one_core_busy():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def held_to_avx2(everyone):
    """OpenVINO would still choose BF16, so its FP32 stands for its default on such a CPU."""
    for each in everyone:
        if each.name == "OpenVINO, FP32":
            yield each._replace(name="OpenVINO")
        elif not re.search("^OpenVINO|ONNX Runtime|FP32", each.name):
            yield each


def row_for(comparison, outcomes, reference):
    ran = [name for name in comparison.peers if name in outcomes]
    if not ran or comparison.ours not in outcomes:
        return None
    peer = min(ran, key=lambda name: outcomes[name].ms)
    own, square = outcomes[comparison.ours], outcomes.get(f"{comparison.ours}, square")
    overlap = 0.7 if comparison.table == entrants.INT8 else 0.9
    return {
        **comparison._asdict(),
        "running": own.running,
        "ms": own.ms,
        "peer": peer,
        "peer_ms": outcomes[peer].ms,
        "ratio": outcomes[peer].ms / own.ms,
        "same_size": square and outcomes[peer].ms / square.ms,
        "agree": reference and agreement((square or own).found, reference.found, overlap),
    }


def measure(model, material, given):
    scenes = material.scenes()
    rivals = list(entrants.peers(model, material, given.yolov5))
    everyone = [*entrants.ours(model, material), *rivals]
    if given.avx2:
        everyone = list(held_to_avx2(everyone))
    planned = cases(model, scenes, given.quick)
    for batch in dict.fromkeys(case.batch for case in planned):
        with closing(Contest(everyone, batch)) as contest:
            for name, reason in contest.not_run.items():
                print(f"{model}, {name}: not run ({reason})")
            for case in (case for case in planned if case.batch == batch):
                compared = [
                    each
                    for each in entrants.comparisons(model)
                    if each.table == entrants.DEFAULTS or not case.table
                ]
                needed = {name for each in compared for name in (each.ours, *each.peers)}
                names = [e.name for e in everyone if e.name.removesuffix(", square") in needed]
                frames = scenes[case.scene][: 2 if "R50" in model else 8]
                with one_core_busy() if case.busy else nullcontext():
                    outcomes = contest.run(frames, case.score, names)
                times = "; ".join(f"{name} {each.ms:.2f}" for name, each in outcomes.items())
                print(f"{model}, {case}: {times}", flush=True)
                for comparison in compared:
                    if row := row_for(comparison, outcomes, outcomes.get(rivals[0].name)):
                        row |= {"model": model, **case._asdict()}
                        if model in entrants.SQUARE and not row["same_size"]:
                            row["agree"] = None  # another input size gives other boxes
                        if case.table or given.avx2:
                            aims = given.avx2 and row["table"] == entrants.DEFAULTS
                            row |= {"target": AVX2_TARGET if aims else None}
                            row |= {"table": case.table or row["table"], "same_size_target": None}
                        yield row


def summarise(rows):
    """Each comparison's geometric mean over its cases, with the worst case in brackets."""
    tables = {}
    for row in rows:
        key = row["model"], row["ours"], tuple(row["peers"])
        tables.setdefault(row["table"], {}).setdefault(key, []).append(row)
    for title, groups in tables.items():
        print(f"\n{title}:\n\n{HEADER}")
        for (model, *_), own in groups.items():
            column = {key: [row[key] for row in own if row[key] is not None] for key in own[0]}
            cells = [
                model if model in TRAINED else f"{model} (seeded)",
                own[0]["running"],
                f"{geometric_mean(column['ms']):.1f}",
                mode(column["peer"]),
                f"{geometric_mean(column['peer_ms']):.1f}",
                with_worst(column["ratio"]),
                "; ".join(f"{own[0][k]:g}" for k in ("target", "same_size_target") if own[0][k]),
                with_worst(column["same_size"]),
                f"{min(column['agree']):.0%}" if column["agree"] else "",
            ]
            print("|", " | ".join(cells), "|")
    return tables


def with_worst(values):
    if len(values) < 2:
        return "".join(f"{value:.2f}" for value in values)
    return f"{geometric_mean(values):.2f} ({min(values):.2f})"


def main():
    flags = {"--avx2": "an extra: hold OpenVINO, torch and OpenCV to AVX2"}
    given, material = from_command_line(__doc__, entrants.MODELS, flags)
    if given.avx2:
        os.environ.update(AVX2)
    rows = [row for model in given.only for row in measure(model, material, given)]
    (given.work / "cpu.json").write_text(json.dumps(rows, indent=1))
    plot(list(summarise(rows)[entrants.DEFAULTS].values()), given.work / "cpu.svg")


if __name__ == "__main__":
    main()
