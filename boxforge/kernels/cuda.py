"""The thin layer over the CUDA driver. No other module calls it.

Pointers, streams and graphs are plain integers, as TensorRT and torch exchange them. Everything but
`has_gpu` and `open_device` expects a context to be current: `with device:` sees to that.
"""

import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxforge.errors import (
    InferenceError,
    OptionError,
    UnavailableError,
    install_advice,
    needs_extra,
    on_jetson,
)

MEMINFO = Path("/proc/meminfo")
_started_in: set[int] = set()
_idle_streams: dict[int, list[int]] = {}  # by context


@functools.cache
def driver() -> Any:
    with needs_extra("cuda", "Using a GPU"):
        from cuda.bindings import driver as bindings
    return bindings


def call(name: str, *arguments: object) -> Any:
    """Call the driver, raise if it fails, and return what it gives besides its status."""
    status, *results = getattr(driver(), name)(*arguments)
    if status != 0:
        raise InferenceError(f"CUDA failed in {name}: {status.name}.")
    return results[0] if results else None


@dataclass(frozen=True)
class Device:
    """A GPU and its primary context, which TensorRT and torch use too."""

    index: int
    name: str
    sm: int
    """The compute capability, as in sm_87."""
    context: Any
    integrated: bool = False
    """Whether its memory is the host's, as on a Jetson."""
    multiprocessors: int = 0
    """Every Orin has the same name, and some power modes switch off part of its GPU."""

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent")


@contextmanager
def entered(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def has_gpu() -> bool:
    _require_same_process()
    try:
        return _count_devices() > 0
    except UnavailableError:
        return False


def open_device(index: int) -> Device:
    _require_same_process()
    return _open_device(index)


@functools.cache  # the context is kept for the life of the process, and with it our kernels
def _open_device(index: int) -> Device:
    count = _count_devices()
    if index not in range(count):
        raise OptionError(f"There is no GPU {index!r}: this machine has {count}, counted from 0.")
    if (needed := toolkit()) > call("cuDriverGetVersion") // 1000:
        update = "Update the driver, or run on the CPU with --device cpu."
        raise UnavailableError(
            f"The packages here are for CUDA {needed}, and the NVIDIA driver only for "
            f"{driver_version()}. {install_advice('cuda') if on_jetson() else update}"
        )
    handle = call("cuDeviceGet", index)
    context = call("cuDevicePrimaryCtxRetain", handle)
    integrated = _attribute(handle, "INTEGRATED")
    multiprocessors = _attribute(handle, "MULTIPROCESSOR_COUNT")
    return Device(index, _name(handle), _sm(handle), context, bool(integrated), multiprocessors)


def free_memory(gpu: Device) -> int:
    """Bytes. On a Jetson the driver leaves out the file cache, which the kernel would give up."""
    if gpu.integrated and (found := re.search(r"MemAvailable:\s*(\d+)", MEMINFO.read_text())):
        return int(found[1]) << 10
    with gpu:
        return int(call("cuMemGetInfo"))


def toolkit() -> int:
    """The major version of the bindings, and so of the NVRTC that they load."""
    return int(driver().CUDA_VERSION) // 1000


def driver_version() -> str:
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


def owner_of(address: int) -> tuple[int, Any]:
    """The GPU and the context of some device memory."""
    names = driver().CUpointer_attribute
    index = call("cuPointerGetAttribute", names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return int(index), call("cuPointerGetAttribute", names.CU_POINTER_ATTRIBUTE_CONTEXT, address)


def current_context() -> int:
    return int(call("cuCtxGetCurrent"))


def current_sm() -> int:
    return _sm(call("cuCtxGetDevice"))


def current_name() -> str:
    return _name(call("cuCtxGetDevice"))


class Resources:
    """Owns memory, streams and graphs, and frees them together, newest first."""

    def __init__(self) -> None:
        self._owned = ExitStack()

    def device_memory(self, size: int) -> int:
        return self._own("cuMemFree", call("cuMemAlloc", max(size, 1)))

    def pinned_memory(self, size: int) -> NDArray[np.uint8]:
        """Host memory that kernels can reach too, at the same address."""
        pointer = self._own("cuMemFreeHost", call("cuMemHostAlloc", size, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))

    def stream(self) -> int:
        """A stream that does not wait for the application's default one.

        It is reused and never destroyed. torch's allocator files its cached memory by stream, and
        a library that exports a frame through DLPack may remember the stream too.
        """
        idle = _idle_streams.setdefault(current_context(), [])
        try:
            stream = idle.pop()
        except IndexError:
            flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = int(call("cuStreamCreate", int(flags)))
        self._owned.callback(idle.append, stream)
        return stream

    def event(self) -> int:
        flags = driver().CUevent_flags.CU_EVENT_DISABLE_TIMING
        return self._own("cuEventDestroy", call("cuEventCreate", int(flags)))

    def capture(self, stream: int, enqueue: Callable[[], None]) -> int:
        """Record what `enqueue` puts on `stream` as a graph.

        Meanwhile other threads may use the GPU, but may not synchronise the whole of it.
        """
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", stream, mode)
        try:
            enqueue()
        except BaseException:
            status, abandoned = driver().cuStreamEndCapture(stream)
            if status == 0:
                call("cuGraphDestroy", abandoned)
            raise
        graph = call("cuStreamEndCapture", stream)
        try:
            return self._own("cuGraphExecDestroy", call("cuGraphInstantiate", graph, 0))
        finally:
            call("cuGraphDestroy", graph)

    def on_free(self, release: Callable[[], object]) -> None:
        """For what another library owns: it is released in its turn, with the context current."""
        self._owned.callback(release)

    def free(self) -> None:
        self._owned.close()

    def _own(self, destructor: str, handle: Any) -> int:
        self._owned.callback(call, destructor, handle)
        return int(handle)


def load_module(cubin: bytes) -> Any:
    return call("cuModuleLoadData", cubin)


def find_function(module: Any, name: str) -> Any:
    return call("cuModuleGetFunction", module, name.encode())


def launch(
    function: Any, grid: tuple[int, int], threads: int, stream: int, arguments: Sequence[Any]
) -> None:
    """`arguments` are ctypes values of the types that the kernel declares."""
    addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    parameters = ctypes.addressof(addresses)
    call("cuLaunchKernel", function, *grid, 1, threads, 1, 1, 0, stream, parameters, 0)


def launch_graph(graph: int, stream: int) -> None:
    call("cuGraphLaunch", graph, stream)


def clear(pointer: int, words: int, stream: int) -> None:
    call("cuMemsetD32Async", pointer, 0, words, stream)


def wait_for(other: int, event: int, stream: int) -> None:
    """What goes on `stream` from now on waits for what is on `other` now. The host does not."""
    call("cuEventRecord", event, other)
    call("cuStreamWaitEvent", stream, event, 0)


def copy_between(target: int, context: Any, span: range, its_context: Any, stream: int) -> None:
    call("cuMemcpyPeerAsync", target, context, span.start, its_context, len(span), stream)


def upload(pointer: int, host: NDArray[Any], stream: int) -> None:
    call("cuMemcpyHtoDAsync", pointer, host.ctypes.data, host.nbytes, stream)


def download(pinned: NDArray[Any], pointer: int, stream: int) -> None:
    call("cuMemcpyDtoHAsync", pinned.ctypes.data, pointer, pinned.nbytes, stream)


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", stream)


def _count_devices() -> int:
    try:
        call("cuInit", 0)
    except (RuntimeError, InferenceError) as error:  # the first: no driver library to load
        raise UnavailableError(
            f"No NVIDIA GPU can be used here ({str(error).rstrip('.')}). "
            "The .onnx model runs on the CPU, with the default backend and precision."
        ) from error
    _started_in.add(os.getpid())
    return int(call("cuDeviceGetCount"))


def _require_same_process() -> None:
    if _started_in and os.getpid() not in _started_in:
        raise InferenceError(
            "This process was forked from one that uses CUDA, which does not survive a fork. "
            'Start workers with multiprocessing\'s "spawn", or open every detector after the fork.'
        )


def _name(handle: Any) -> str:
    return str(call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode())


def _sm(handle: Any) -> int:
    major, minor = (_attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return major * 10 + minor


def _attribute(handle: Any, name: str) -> int:
    attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, handle))
