"""From frame to boxes in one CUDA graph: upload, preprocess, network, NMS, download.

The `tensorrt` and `torch` backends are this one class, with different networks.
"""

import gc
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from boxforge.kernels import cuda, preprocess
from boxforge.runtime.backends.base import Backend, Outputs, Placed
from boxforge.runtime.backends.borrow import Borrower
from boxforge.runtime.backends.buffers import PICTURES, Link, Results, Staging
from boxforge.runtime.backends.preload import Preloader
from boxforge.runtime.options import Compiled
from boxforge.runtime.surface import Pixels, Surface, host_bytes
from boxforge.spec import IMAGES, Thresholds

_FULL_HD = 1080 * 1920 * 3
_CAPTURING = threading.Lock()


class Network(ABC):
    """Everything from `images` to the outputs of NMS. Its calls come with the context current."""

    name: str

    @abstractmethod
    def enqueue(self, batch: int, addresses: Mapping[str, int], stream: int) -> None:
        """After one call for a batch size, further ones may do only what a graph can capture."""

    def capture(self, resources: cuda.Resources, stream: int, enqueue: Callable[[], None]) -> int:
        """An executable graph of `enqueue`, which lasts as long as `resources`."""
        return resources.capture(stream, enqueue)


class GpuBackend(Backend):
    """If `mapped`, the GPU works in the host's pinned memory, and nothing goes up or down."""

    reads_surfaces = True

    def __init__(
        self,
        gpu: cuda.Device,
        compiled: Compiled,
        load: Callable[[cuda.Resources], Network],
        mapped: bool = False,
    ) -> None:
        self._gpu, self._compiled, self._mapped = gpu, compiled, mapped
        self._preloader = Preloader(gpu, mapped, _CAPTURING)
        self.spec, self.canvas, self.batch = compiled.spec, compiled.canvas, compiled.batch
        self.precision, self.device = compiled.precision, gpu.name
        self._lasting, self._by_capacity = cuda.Resources(), cuda.Resources()
        self._graphs: dict[int, tuple[int, Outputs]] = {}
        self._staging: Staging | None = None
        self._staged = 0
        with gpu:
            self._stream = self._lasting.stream()
            self._free = weakref.finalize(
                self,
                _free,
                os.getpid(),
                gpu,
                self._stream,
                self._preloader,
                self._by_capacity,
                self._lasting,
            )
            self._free.atexit = False  # the driver may be gone by then, and frees it all anyway
            try:
                self._borrow = Borrower(gpu, self._stream, self._lasting)
                self._network = load(self._lasting)
                self._images = self._lasting.device_memory(
                    self.batch * preprocess.image_bytes(compiled.canvas, compiled.half_input)
                )
                self._results = Results(self._lasting, self.batch, compiled.slots, mapped)
            except BaseException:
                self._free()
                raise
        self.name = self._network.name

    def preload(self, pixels: Pixels) -> Pixels:
        return self._preloader(pixels)

    def stage(self, pictures: Sequence[Placed], thresholds: Thresholds) -> None:
        needed = sum(host_bytes(each.frame) for each in pictures)
        if self._staging is None or needed > self._staging.capacity:
            self._staging = self._grow(needed)
        pictures = list(pictures)
        for index, (frame, *_) in enumerate(pictures):
            if isinstance(frame, Surface) and frame.stream is not None:
                with self._gpu:
                    pictures[index] = pictures[index]._replace(frame=self._borrow(frame, index))
        self._staging.write(pictures, thresholds)
        self._staged = len(pictures)

    def infer(self) -> Outputs:
        with self._gpu:
            graph, outputs = self._graphs.get(self._staged) or self._capture(self._staged)
            cuda.launch_graph(graph, self._stream)
            cuda.synchronize(self._stream)
        return outputs

    def close(self) -> None:
        self._free()

    def _grow(self, needed: int) -> Staging:
        """Up to full HD, the first buffer is the last. The graphs go with the old addresses."""
        capacity = max(
            needed, 2 * self._staging.capacity if self._staging else _FULL_HD * self.batch
        )
        self._staging = None
        self._graphs.clear()
        with self._gpu:
            cuda.synchronize(self._stream)
            self._by_capacity.free()
            return Staging(
                self._by_capacity,
                self.batch,
                capacity,
                self.spec.proposals_per_run or 0,
                self._mapped,
                Link(self._gpu, self._stream),
            )

    def _capture(self, batch: int) -> tuple[int, Outputs]:
        staging, compiled, stream = self._staging, self._compiled, self._stream
        assert staging is not None
        addresses = {IMAGES: self._images, **staging.addresses, **self._results.addresses}

        def enqueue() -> None:
            if not self._mapped:
                preprocess.enqueue_upload(staging.host.ctypes.data, staging.device, stream)
            preprocess.enqueue(
                self.spec.recipe,
                compiled.canvas,
                compiled.half_input,
                batch,
                addresses[PICTURES],
                self._images,
                stream,
            )
            self._network.enqueue(batch, addresses, stream)
            if not self._mapped:
                cuda.download(self._results.host, self._results.device, stream)

        with _undisturbed():
            enqueue()  # loads kernels and picks algorithms, which a capture may not do
            cuda.synchronize(stream)
            graph = self._network.capture(self._by_capacity, stream, enqueue)
        self._graphs[batch] = graph, self._results.first(batch)
        return self._graphs[batch]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """torch allows one capture in a process, and collecting another detector would free memory."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def _free(process: int, gpu: cuda.Device, stream: int, *owners: cuda.Resources | Preloader) -> None:
    if os.getpid() != process:  # a forked child has no context, and nothing of its own to free
        return
    with gpu:
        cuda.synchronize(stream)
        for resources in owners:
            resources.free()
