"""Send frames to the GPU from other threads, while it works on earlier ones."""

import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager

from boxforge.kernels import cuda
from boxforge.runtime.backends.buffers import Block, Link
from boxforge.runtime.surface import Pixels, Surface, surface


class _Slot:
    """Room for one frame, and a stream of its own, so that no frame waits for another's upload."""

    def __init__(self, gpu: cuda.Device, size: int, mapped: bool) -> None:
        self.resources = cuda.Resources()
        try:
            self.block = Block(self.resources, {"pixels": ("uint8", (size,))}, mapped)
            self.link = None if mapped else Link(gpu, self.resources.stream())
        except BaseException:
            self.resources.free()
            raise


class _Lease:
    """Its slot is free again when nothing refers to it."""


class Preloader:
    """It has as many slots as frames have ever waited at once."""

    def __init__(
        self,
        gpu: cuda.Device,
        mapped: bool,
        capturing: AbstractContextManager[object],
    ) -> None:
        self._gpu, self._mapped, self._capturing = gpu, mapped, capturing
        self._state = threading.Condition()  # guards the slots, and is not held during a copy
        self._closed, self._copying = False, 0
        self._slots: set[_Slot] = set()
        self._idle: deque[_Slot] = deque()

    def __call__(self, pixels: Pixels) -> Pixels:
        array = pixels.owner if isinstance(pixels, Surface) else pixels
        with self._state:
            if self._closed:
                return pixels
            slot = self._take(array.nbytes)
            weakref.finalize(lease := _Lease(), self._idle.append, slot)
            self._copying += 1
        try:
            slot.block.put(array, 0, slot.link)
            if slot.link:
                with self._gpu:
                    cuda.synchronize(slot.link.stream)
        finally:
            with self._state:
                self._copying -= 1
                self._state.notify_all()
        encoding = pixels.encoding if isinstance(pixels, Surface) else "bgr"
        return surface(slot.block.device, array.shape, None, encoding, lease)

    def free(self) -> None:
        with self._state:
            self._closed = True
            self._state.wait_for(lambda: not self._copying)
            while self._slots:
                self._slots.pop().resources.free()

    def _take(self, size: int) -> _Slot:
        slot = self._idle.pop() if self._idle else None
        if slot is None or slot.block.host.size < size:
            with self._capturing, self._gpu:  # allocating must not meet another thread's capture
                if slot is not None:
                    self._slots.remove(slot)
                    slot.resources.free()
                self._slots.add(slot := _Slot(self._gpu, size, self._mapped))
        return slot
