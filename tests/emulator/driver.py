"""The CUDA driver, as `cuda.bindings.driver` presents it.

Work on a stream is held back until somebody waits for it, new memory is full of junk and fenced,
and whatever CUDA forbids during a capture is an error here too.
"""

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections import Counter
from functools import partial

import numpy as np
from cuda.bindings import driver as real

from boxforge.kernels import cuda
from tests.emulator.kernels import IllegalAddressError, Kernel

_FENCE, _JUNK = 256, 0xFF  # as a float, the junk is NaN
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuDriver")
_DURING_CAPTURE = ("cuCtx", "cuLaunchKernel", "cuStreamEndCapture")
_checked_signatures = set()


class Allocation:
    def __init__(self, size, pinned):
        self._bytes = np.full(size + 3 * _FENCE, _JUNK, np.uint8)
        self._start = _FENCE + -self._bytes.ctypes.data % _FENCE
        self.address, self.size, self.pinned = self._bytes.ctypes.data + self._start, size, pinned
        self.context = None

    def require_intact(self):
        fences = self._bytes[: self._start], self._bytes[self._start + self.size :]
        assert all((fence == _JUNK).all() for fence in fences), "a write went past an allocation"


class Stream:
    def __init__(self):
        self.pending, self.captured, self.thread = [], None, None
        self.known_to_torch = False

    def enqueue(self, work):
        self.thread = threading.get_ident()
        (self.pending if self.captured is None else self.captured).append(work)

    def drain(self):
        try:
            while self.pending:
                self.pending.pop(0)()
        except IllegalAddressError:
            self.pending.clear()  # a GPU does nothing more after a fault
            raise


class Driver:
    """Methods named `do_cuX` answer for `cuX`; everything else comes from the real bindings."""

    def __init__(self):
        self.name, self.sm, self.multiprocessors = "Emulated GPU", 89, 16
        self.devices, self.integrated, self.free_bytes = 1, False, 8 << 30
        self.default_stream, self.events, self._primary = Stream(), {}, {}
        self.backwards = False
        """Run blocks and threads last to first."""
        self.calls = Counter()
        self.compilations = 0
        """How often an engine had to compile its kernels for a batch size."""
        self.memory, self.streams, self.graphs = {}, {}, {}
        self._loaded, self._adopted = {}, {}
        self._handles = itertools.count(0x1000)
        self._thread = threading.local()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        answer = getattr(self, f"do_{name}")

        def call(*arguments):
            _check_signature(name, arguments)
            self.calls[name] += 1
            assert self.contexts or name.startswith(_WITHOUT_CONTEXT), f"{name} with no context"
            if not name.startswith(_DURING_CAPTURE) and not name.endswith("Async"):
                self.require_no_capture(name)
            result = answer(*arguments)
            return (real.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def require_all_freed(self):
        idle = {stream for streams in cuda._idle_streams.values() for stream in streams}
        leaks = self.memory, self.streams.keys() - idle, self.graphs, self.events
        assert not any(leaks), "something was not freed"

    def require_no_capture(self, what):
        assert all(s.captured is None for s in self._own_streams()), f"{what} during a capture"

    def _own_streams(self):
        """Those that this thread used last. The rules of capture bind only their own thread."""
        return [s for s in list(self.streams.values()) if s.thread == threading.get_ident()]

    def _stream(self, handle):
        return self.default_stream if handle == 1 else self.streams[handle]

    def require_inside(self, address, size, pinned=False):
        owners = (b for b in list(self.memory.values()) if b.pinned == pinned or self.integrated)
        assert any(b.address <= address <= b.address + b.size - size for b in owners), (
            f"{size} bytes at {address:#x} are not in {'pinned' if pinned else 'device'} memory"
        )

    def do_cuInit(self, flags):
        pass

    def do_cuDeviceGetCount(self):
        return self.devices

    def do_cuDriverGetVersion(self):
        return 13000

    def do_cuMemGetInfo(self):
        return self.free_bytes

    def do_cuDeviceGet(self, index):
        return real.CUdevice(index)

    def do_cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def do_cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.sm, 10)
        known = {"MAJOR": major, "MINOR": minor, "INTEGRATED": self.integrated}
        known["COUNT"] = self.multiprocessors
        return known[attribute.name.rpartition("_")[2]]

    def do_cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(self._primary.setdefault(int(device), next(self._handles)))

    def do_cuPointerGetAttribute(self, attribute, address):
        blocks = list(self.memory.values())
        (block,) = (b for b in blocks if b.address <= address < b.address + b.size)
        if attribute.name.endswith("CONTEXT"):
            return real.CUcontext(block.context)
        return next((n for n, own in self._primary.items() if own == block.context), 0)

    def do_cuEventCreate(self, flags):
        return real.CUevent(self._register(self.events, None))

    def do_cuEventDestroy(self, event):
        del self.events[int(event)]

    def do_cuEventRecord(self, event, stream):
        self.events[event] = self._stream(stream)

    def do_cuStreamWaitEvent(self, stream, event, flags):
        self.streams[stream].enqueue(self.events[event].drain)

    def do_cuMemcpyPeerAsync(self, target, context, source, its_context, size, stream):
        self.require_inside(source, size)
        assert int(its_context) != int(context)
        self.streams[stream].enqueue(lambda: self._copy_in(target, source, size))

    def do_cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def do_cuCtxPopCurrent(self):
        return self.contexts.pop()

    def do_cuCtxGetCurrent(self):
        return self.contexts[-1]

    def do_cuCtxSynchronize(self):
        self.require_no_capture("cuCtxSynchronize")
        for stream in self.streams.values():
            stream.drain()

    def do_cuCtxGetDevice(self):
        return real.CUdevice(0)

    def do_cuMemAlloc(self, size):
        return real.CUdeviceptr(self._allocate(size, pinned=False))

    def do_cuMemHostAlloc(self, size, flags):
        return self._allocate(size, pinned=True)

    def do_cuMemFree(self, address):
        self._free(int(address), pinned=False)

    def do_cuMemFreeHost(self, address):
        self._free(address, pinned=True)

    def _copy_in(self, device, source, size):
        self.require_inside(device, size)
        ctypes.memmove(device, source, size)

    def do_cuMemcpyHtoDAsync(self, device, host, size, stream):
        self._stream(stream).enqueue(lambda: self._copy_in(device, host, size))

    def do_cuMemcpyDtoHAsync(self, host, device, size, stream):
        def copy():
            self.require_inside(host, size, pinned=True)
            self.require_inside(device, size)
            ctypes.memmove(host, device, size)

        self.streams[stream].enqueue(copy)

    def do_cuMemsetD32Async(self, address, value, words, stream):
        assert address % 4 == 0
        content = np.full(words, value, np.uint32)
        self.streams[stream].enqueue(
            lambda: ctypes.memmove(address, content.ctypes.data, 4 * words)
        )

    def do_cuStreamCreate(self, flags):
        return real.CUstream(self._register(self.streams, Stream()))

    def do_cuStreamDestroy(self, stream):
        assert not self.streams[int(stream)].known_to_torch, "torch's allocator still holds it"
        self.streams.pop(int(stream)).drain()

    def do_cuStreamSynchronize(self, stream):
        self._stream(stream).drain()
        for block in list(self.memory.values()):
            block.require_intact()

    def do_cuStreamBeginCapture(self, stream, mode):
        self.streams[stream].captured, self.streams[stream].thread = [], threading.get_ident()

    def do_cuStreamEndCapture(self, stream):
        work, self.streams[stream].captured = self.streams[stream].captured, None
        return real.CUgraph(self._register(self.graphs, work))

    def do_cuGraphInstantiate(self, graph, flags):
        return real.CUgraphExec(self._register(self.graphs, self.graphs[int(graph)]))

    def do_cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    do_cuGraphExecDestroy = do_cuGraphDestroy

    def do_cuGraphLaunch(self, graph, stream):
        for work in self.graphs[graph]:
            self.streams[stream].enqueue(work)

    def do_cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        return real.CUmodule(self._register(self._loaded, cubin))

    def do_cuModuleGetFunction(self, module, name):
        assert b"\0" + name + b"\0" in self._loaded[int(module)], f"the cubin has no {name}"
        return real.CUfunction(self._register(self._loaded, Kernel(name.decode())))

    def do_cuLaunchKernel(self, function, *launch):
        grid_x, grid_y, grid_z, threads, *rest, stream, parameters, extra = launch
        assert (grid_z, *rest, extra) == (1, 1, 1, 0, 0), "not emulated"
        assert 0 < grid_x < 2**31
        assert 0 < grid_y < 2**16
        assert 0 < threads <= 1024
        kernel, reachable = self._loaded[int(function)], partial(self._reachable, self.contexts[-1])
        self.streams[stream].enqueue(
            kernel.bind((grid_x, grid_y), threads, parameters, self.backwards, reachable)
        )

    def adopt(self, owner, address, size):
        """Memory that TensorRT or torch would have on the GPU is device memory while it lives."""
        self._adopted[id(owner)] = address, size
        weakref.finalize(owner, self._adopted.pop, id(owner), None)

    def _reachable(self, context):
        """Pinned memory is every context's. Other host memory is none's, even on a Jetson."""
        blocks = (b for b in list(self.memory.values()) if b.pinned or b.context == int(context))
        return [*((block.address, block.size) for block in blocks), *self._adopted.copy().values()]

    def _allocate(self, size, pinned):
        assert size > 0
        block = Allocation(size, pinned)
        self.memory[block.address], block.context = block, int(self.contexts[-1])
        return block.address

    def _free(self, address, pinned):
        assert not any(s.pending for s in self._own_streams()), "freed with work in flight"
        block = self.memory.pop(address)
        assert block.pinned == pinned
        block.require_intact()

    def _register(self, table, item):
        table[handle := next(self._handles)] = item
        return handle


def _check_signature(name, arguments):
    """The real binding converts its arguments, or raises TypeError, before it misses the driver."""
    if (signature := (name, *map(type, arguments))) not in _checked_signatures:
        with contextlib.suppress(RuntimeError):
            getattr(real, name)(*arguments)
        _checked_signatures.add(signature)
