"""Run TensorRT's builder in a child process.

A builder can abort, or be killed for memory, and it never gives back all that it took. The
application that embeds us must feel none of that. This module is both the parent's call and the
child's program.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from boxforge.errors import BuildError, UnavailableError
from boxforge.kernels import cuda, tensorrt

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)

_ORDER, _MODEL, _PLAN = "order.json", "model.onnx", "model.plan"
_KILLED = (
    "The build was killed, most likely for lack of memory. Close other programs, "
    "or build with a smaller --size or --batch."
)


class KilledError(BuildError):
    """The builder was stopped from outside, which says nothing about the graph."""


@dataclass(frozen=True)
class Order:
    batch: int
    device: int | None
    """The GPU to time kernels on. TensorRT-RTX needs none for an architecture that it lists."""
    sm: int | None
    timing_cache: str | None
    """None for TensorRT-RTX, which times nothing while it builds."""
    workspace: int | None = None
    """The most bytes of scratch memory that a layer may ask for."""


def compile_plan(model: "ir.Model", order: Order) -> bytes:
    import onnx_ir as ir

    from boxforge.graph.packed_input import without_transpose

    if tensorrt.module_name() == tensorrt.RTX:  # the child gives it the input's layout instead
        model = without_transpose(model)
    if not find_spec("polygraphy"):
        raise UnavailableError("Building an engine needs Polygraphy: pip install polygraphy")
    with tempfile.TemporaryDirectory(prefix="boxforge-") as name:
        folder = Path(name)
        ir.save(model, folder / _MODEL)
        (folder / _ORDER).write_text(json.dumps(asdict(order)))
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            cwd=folder,
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        said = child.stdout.strip()
        if child.returncode < 0 and child.returncode == -signal.SIGKILL:  # Windows has no such name
            raise KilledError(f"{_KILLED}\n{said}".strip())
        if child.returncode:
            raise BuildError(f"{_explain(child.returncode)}\n{said}".strip())
        if said:  # without a GPU it complains of that, and builds all the same
            log.log(
                logging.DEBUG if order.device is None else logging.WARNING, "TensorRT: %s", said
            )
        return (folder / _PLAN).read_bytes()


def _explain(status: int) -> str:
    if status > 0:
        return "TensorRT could not build the engine:"
    return f"TensorRT's builder crashed ({signal.Signals(-status).name}):"


def _environment(folder: Path) -> dict[str, str]:
    rtx = tensorrt.module_name() == tensorrt.RTX
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(rtx)),
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
    }
    # At any plugin node RTX's parser opens libtensorrt_rtx.so, but the wheel ships only .so.1.
    if rtx and (libraries := find_spec("tensorrt_rtx_libs")) and libraries.origin:
        shipped = Path(libraries.origin).with_name("libtensorrt_rtx.so.1")
        if shipped.exists():
            (folder / shipped.stem).symlink_to(shipped)
            paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return environment


def _build(order: Order) -> None:
    from polygraphy.backend import trt as polygraphy

    from boxforge.kernels import plugins

    plugins.register()
    builder, network, parser = polygraphy.network_from_onnx_path(_MODEL, strongly_typed=True)
    profile = polygraphy.Profile()
    for index in range(network.num_inputs):
        first, *rest = (tensor := network.get_input(index)).shape
        least, most = (1, order.batch) if first == -1 else (first, first)
        profile.add(tensor.name, min=(least, *rest), opt=(most, *rest), max=(most, *rest))
    cache = order.timing_cache
    if tensorrt.module_name() == tensorrt.RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        plugins.declare_packed_input(network)
        targets = [divmod(order.sm, 10)] if order.sm and order.device is None else None
        use_gpu = order.device is not None
        create = CreateConfigRTX(use_gpu=use_gpu, compute_capabilities=targets, profiles=[profile])
        config, flags = create(builder, network), tensorrt.load().BuilderFlag
        config.set_flag(flags.REQUIRE_USER_ALLOCATION)  # or a CUDA graph cannot capture it
        config.clear_flag(flags.TF32)  # as Polygraphy does for mainline
    else:
        earlier = cache if cache and Path(cache).exists() else None
        config = polygraphy.CreateConfig(profiles=[profile], load_timing_cache=earlier)(
            builder, network
        )
    if order.workspace:
        config.set_memory_pool_limit(tensorrt.load().MemoryPoolType.WORKSPACE, order.workspace)
    plan = polygraphy.engine_bytes_from_network((builder, network, parser), config, cache)
    Path(_PLAN).write_bytes(memoryview(plan))


def _main() -> None:
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity, G_LOGGER.colors = G_LOGGER.WARNING, False
    order = Order(**json.loads(Path(_ORDER).read_text()))
    try:
        with nullcontext() if order.device is None else cuda.open_device(order.device):
            _build(order)
    except PolygraphyException:
        sys.exit(1)  # it has already printed TensorRT's own words


if __name__ == "__main__":
    _main()
