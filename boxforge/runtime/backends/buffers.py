"""The GPU pipeline's memory. Each direction is one block, so that it moves in one transfer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxforge.kernels import cuda, preprocess
from boxforge.runtime.backends.base import Outputs, Placed, write_proposals
from boxforge.runtime.surface import Surface, host_bytes, surface
from boxforge.spec import ALL_THRESHOLDS, PROPOSALS, VALID_SIZE, Thresholds, output_layout

ALIGNMENT = 256  # TensorRT asks this of every tensor's address
PICTURES = "pictures"
STRIP_BYTES = 1 << 20  # copying this takes far longer than the call that starts its upload

Layout = Mapping[str, tuple[str, tuple[int, ...]]]


class Link(NamedTuple):
    """The way to a GPU with memory of its own."""

    gpu: cuda.Device
    stream: int


class Block:
    """Named arrays, laid out alike in pinned host memory and on the device.

    If `mapped`, the two are the same memory.
    """

    def __init__(self, resources: cuda.Resources, layout: Layout, mapped: bool) -> None:
        self.offsets, size = {}, 0
        for name, (dtype, shape) in layout.items():
            self.offsets[name] = size
            size += -(-math.prod(shape) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT
        self.host = resources.pinned_memory(size)
        self.device = self.host.ctypes.data if mapped else resources.device_memory(size)
        self.arrays: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, self.host, self.offsets[name])
            for name, (dtype, shape) in layout.items()
        }
        self.addresses = {name: self.device + offset for name, offset in self.offsets.items()}

    def put(self, array: NDArray[np.uint8], offset: int, link: Link | None) -> None:
        """Pack `array` into the pinned memory. With a `link`, also start its upload.

        It goes in strips of rows, so that the bus moves each strip while the host copies the next.
        """
        packed = np.ndarray(array.shape, np.uint8, self.host, offset)
        if link is None:
            np.copyto(packed, array)
            return
        row_bytes = packed.strides[0]
        rows = -(-STRIP_BYTES // row_bytes)
        with link.gpu:
            for top in range(0, len(array), rows):
                np.copyto(strip := packed[top : top + rows], array[top : top + rows])
                cuda.upload(self.device + offset + top * row_bytes, strip, link.stream)


class Staging(Block):
    """What goes up: its own length, the thresholds, where each picture lies, then the pixels.

    The graph uploads that length. With a `link` to the graph's stream, large frames are sent ahead
    of the graph instead, and the length leaves them out.
    """

    def __init__(
        self,
        resources: cuda.Resources,
        batch: int,
        capacity: int,
        proposals: int = 0,
        mapped: bool = False,
        link: Link | None = None,
    ) -> None:
        layout: Layout = {
            "words": ("uint32", (1,)),
            **{name: (dtype, (1,)) for name, dtype in ALL_THRESHOLDS.items()},
            VALID_SIZE: ("int32", (batch, 2)),
            PROPOSALS: ("float32", (batch, proposals, 4)),
            PICTURES: ("uint8", (batch, preprocess.PICTURE.size)),
            "pixels": ("uint8", (capacity,)),
        }
        super().__init__(resources, layout, mapped)
        self.capacity, self._link = capacity, None if mapped else link
        self._thresholds: Thresholds | None = None

    def write(self, pictures: Sequence[Placed], thresholds: Thresholds) -> None:
        if thresholds is not self._thresholds:
            self._thresholds = None  # until all are written
            for name in ALL_THRESHOLDS:
                self.arrays[name][0] = getattr(thresholds, name)
            self._thresholds = thresholds
        start = end = self.offsets["pixels"]
        is_large = sum(host_bytes(each.frame) for each in pictures) >= 2 * STRIP_BYTES
        link = self._link if is_large else None
        if self.arrays[PROPOSALS].size:
            write_proposals(pictures, self.arrays[PROPOSALS])
        for index, (frame, place, _) in enumerate(pictures):
            if not isinstance(frame, Surface):
                frame = surface(0, frame.shape, None, "bgr", frame)
            address, encoding = frame.address, preprocess.ENCODINGS.index(frame.encoding)
            if frame.on_host:
                self.put(frame.owner, end, link)
                address, end = self.device + end, end + frame.owner.size
            geometry = (*place.picture, *place.resized, place.top, place.left)
            described = (address, *frame.strides, encoding, *geometry)
            preprocess.PICTURE.pack_into(self.arrays[PICTURES][index], 0, *described)
            self.arrays[VALID_SIZE][index] = place.resized
        self.arrays["words"][0] = -(-(start if link else end) // preprocess.WORD_BYTES)


class Results(Block):
    """What comes down: the model's outputs."""

    def __init__(self, resources: cuda.Resources, batch: int, slots: int, mapped: bool) -> None:
        layout = output_layout(slots).items()
        super().__init__(
            resources, {name: (kind, (batch, *shape)) for name, (kind, shape) in layout}, mapped
        )

    def first(self, batch: int) -> Outputs:
        return Outputs(*(array[:batch] for array in self.arrays.values()))
