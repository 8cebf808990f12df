"""The GPU benchmarks run on the emulated device and agree with their peers. No time is judged."""

from benchmarks import kernels
from boxforge.kernels import cuda


def test_the_nms_benchmark_compares_equal_work(emulator, gpu):
    resources = cuda.Resources()
    with gpu:
        *_, same = kernels.compare(300, 5, resources, device="cpu", runs=1)
        resources.free()
    assert same
