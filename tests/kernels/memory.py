"""Arrays on the device, for tests that launch a kernel themselves."""

import contextlib

import numpy as np

from boxforge.kernels import cuda


class Scratch:
    def __init__(self, resources):
        self.resources, self.stream = resources, resources.stream()

    def put(self, array):
        array = np.ascontiguousarray(array)
        address = self.resources.device_memory(array.nbytes)
        cuda.call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        cuda.call("cuCtxSynchronize")  # the copy is on the default stream, which ours ignores
        return address

    def junk(self, shape, dtype):
        return self.put(np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xAB, np.uint8))

    def get(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        cuda.synchronize(self.stream)
        cuda.call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
        return array


@contextlib.contextmanager
def scratch(gpu):
    resources = cuda.Resources()
    with gpu:
        try:
            yield Scratch(resources)
        finally:
            resources.free()
