"""torch's CUDA streams and graphs over the emulated driver, with CPU tensors as device memory."""

import contextlib
import ctypes
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from boxforge.runtime.backends.torch import kernels, network

aten = torch.ops.aten
_WAITS_FOR_DEVICE = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh)
_ACCUMULATES_IN_FP32 = (aten.convolution, aten.mm, aten.bmm, aten.addmm)


class OnStream(TorchDispatchMode):
    """Runs each operator in its place on the stream, and during a capture also records it."""

    def __init__(self, driver, stream):
        super().__init__()
        self._driver, self._stream, self.made = driver, stream, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, stream = kwargs or {}, self._stream
        if operator.overloadpacket in _WAITS_FOR_DEVICE:
            self._driver.require_no_capture(operator)
        stream.drain()
        result = _run(operator, args, kwargs)
        # torch frees in stream order: memory outlives the kernels that are launched on it.
        self.made.append(result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self._driver.adopt(storage, storage.data_ptr(), storage.nbytes())
        if stream.captured is not None and not operator.is_view:

            def replay():
                again = _run(operator, args, kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

            stream.captured.append(replay)
        return result


def _run(operator, args, kwargs):
    """As tensor cores do, and far sooner than the CPU's own FP16 kernels."""
    if operator.overloadpacket in _ACCUMULATES_IN_FP32 and args[0].dtype == torch.float16:
        assert all(a.dtype == torch.float16 for a in args if isinstance(a, torch.Tensor))
        return operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).half()
    return operator(*args, **kwargs)


def install(monkeypatch, driver):
    current, driver.torch_pools = [], Counter()  # the graphs in each memory pool

    @contextlib.contextmanager
    def on_stream(stream):
        current.append(stream)
        driver.streams[stream.cuda_stream].known_to_torch = True
        try:
            with OnStream(driver, driver.streams[stream.cuda_stream]):
                yield
                driver.streams[stream.cuda_stream].drain()
        finally:
            current.pop()

    class Graph:
        def raw_cuda_graph_exec(self):
            return int(self.handle)

        def pool(self):
            return self.pool_id

        def reset(self):
            driver.torch_pools[self.pool_id] -= 1
            driver.do_cuGraphExecDestroy(self.handle)

    @contextlib.contextmanager
    def capturing(graph, *, pool, stream, capture_error_mode):
        assert pool is None or driver.torch_pools[pool], "the pool ended with its last graph"
        graph.pool_id = pool or object()
        driver.torch_pools[graph.pool_id] += 1
        driver.do_cuStreamBeginCapture(stream.cuda_stream, capture_error_mode)
        try:
            yield
        finally:
            graph.handle = driver.do_cuStreamEndCapture(stream.cuda_stream)

    def tensor_at(interface, device):
        driver.require_no_capture("wrapping a pointer")
        dtype, (address, _) = np.dtype(interface["typestr"]), interface["data"]
        size = math.prod(interface["shape"]) * dtype.itemsize
        driver.require_inside(address, size)
        memory = (ctypes.c_uint8 * size).from_address(address)
        return torch.from_numpy(np.ndarray(interface["shape"], dtype, memory))

    # Only the backend sees these: the rest of torch must go on believing that it has no GPU.
    cuda = SimpleNamespace(
        is_available=lambda: True,
        ExternalStream=lambda pointer, device: SimpleNamespace(cuda_stream=pointer),
        stream=on_stream,
        current_stream=lambda: current[-1],
        CUDAGraph=Graph,
        graph=capturing,
    )
    assert all(hasattr(torch.cuda, name) for name in vars(cuda))
    assert all(hasattr(torch.cuda.CUDAGraph, name) for name in vars(Graph) if name[0] != "_")
    monkeypatch.setattr(network, "torch_cuda", cuda)
    monkeypatch.setattr(kernels, "torch_cuda", cuda)
    monkeypatch.setattr(network, "torch_device", lambda gpu: torch.device("cpu"))
    monkeypatch.setattr(network, "tensor_at", tensor_at)
