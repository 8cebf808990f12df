"""Load OpenVINO without its telemetry, and ask it about this CPU."""

import functools
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from boxforge.errors import UnavailableError, needs_extra
from boxforge.runtime.forks import bind_to_process

# Earlier versions report every import to their vendor, and no variable stops them.
_PACKAGES, _OLDEST = ("openvino", "openvino-telemetry"), (2026, 5)
_started_in: set[int] = set()


def core() -> Any:
    if _started_in and os.getpid() not in _started_in:
        raise UnavailableError(
            "This process was forked from one that uses OpenVINO, whose threads do not survive a "
            'fork. For that backend, start workers with multiprocessing\'s "spawn", or open no '
            "detector before the fork."
        )
    return _core()


@functools.cache
def _core() -> Any:
    started = _load().Core()
    _started_in.add(bind_to_process(started))
    return started


def _load() -> Any:
    for name in _PACKAGES:
        for found in metadata.distributions(name=name):
            if tuple(map(int, re.findall(r"\d+", found.version))) < _OLDEST:
                raise UnavailableError(
                    f"{name} {found.version} is too old for the openvino backend. "
                    "In the boxforge checkout, run: pip install '.[openvino]'"
                )
            break  # the first on the path is the one that is imported
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    try:
        with needs_extra("openvino", "The openvino backend"):
            import openvino
    except ImportError as error:
        raise UnavailableError(f"openvino is installed but does not import: {error}") from error
    return openvino


def has_native_bf16() -> bool:
    """OpenVINO still lists BF16 when its kernels are held to an older instruction set."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    held_back = re.fullmatch("SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", limit.upper())
    return not held_back and "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_amx() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "amx_int8" in info.read_text()


def cpu_name() -> str:
    return str(core().get_property("CPU", "FULL_DEVICE_NAME"))
