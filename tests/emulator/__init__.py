"""An emulated GPU, on which the product's real GPU code runs unchanged.

It proves results, addresses, ordering and the rules of graph capture. It says nothing about speed,
about races between blocks, or about what a real TensorRT engine computes.
"""

from importlib.util import find_spec

from boxforge.kernels import cuda
from tests.emulator import tensorrt
from tests.emulator.driver import Driver


def install(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(cuda, "driver", lambda: driver)
    monkeypatch.setattr(cuda, "_idle_streams", {})
    if find_spec("torch"):
        from tests.emulator import torch_cuda

        torch_cuda.install(monkeypatch, driver)
    tensorrt.install(monkeypatch, driver)
    return driver
