import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from boxforge.cli import options
from boxforge.cli.output import print_json, printable
from boxforge.errors import UnavailableError, on_jetson

if TYPE_CHECKING:
    from boxforge.doctor.finding import Finding

_COLOURS = {"ok": "green", "absent": "yellow", "FAILED": "red"}


def doctor(
    device: Annotated[int, typer.Option(help="Which GPU.")] = 0, as_json: options.Json = False
) -> None:
    """Show what is installed. On a GPU, prove every kernel and plugin, in FP16 and INT8."""
    logging.getLogger("boxforge").setLevel(logging.WARNING)
    findings = []
    for topic, state, text in _findings(device):
        text = text.replace(f"{Path.home()}/", "~/")  # it is meant to be pasted in public
        findings.append({"topic": topic, "state": state, "text": text})
        if not as_json:
            mark = typer.style(f"{state:6}", fg=_COLOURS[state])
            typer.echo(f"{mark}  {topic:25}  " + printable(text).replace("\n", "\n" + " " * 35))
    if as_json:
        print_json(findings)
    if any(each["state"] == "FAILED" for each in findings):
        raise typer.Exit(1)


def _findings(device: int) -> "Iterator[Finding]":
    from boxforge.doctor.finding import Finding
    from boxforge.doctor.installed import installed

    base = list(installed())
    yield from base
    if any(each.state == "FAILED" and each.topic != "TensorRT" for each in base):
        return
    from boxforge.kernels import cuda

    try:
        gpu = cuda.open_device(device)
    except UnavailableError as error:
        yield Finding("GPU", "FAILED" if on_jetson() else "absent", str(error))
        return
    from boxforge.doctor.engines import check_engines
    from boxforge.doctor.kernels import check_kernels
    from boxforge.measure.power import power_mode

    facts = [gpu.name, f"sm_{gpu.sm}", f"CUDA {cuda.driver_version()} driver"]
    facts += [f"{gpu.multiprocessors} multiprocessors"]
    facts += [f"{cuda.free_memory(gpu) / 1e9:.1f} GB free" + ", shared" * gpu.integrated]
    facts += [f"power mode {mode}"] if (mode := power_mode()) else []
    yield Finding("GPU", "ok", ", ".join(facts))
    yield from check_kernels(gpu)
    yield from check_engines(gpu)
