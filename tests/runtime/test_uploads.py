"""How frames reach the GPU: what overlaps, and what waits for what."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from boxforge import Detector
from boxforge.runtime.backends.preload import Preloader
from tests.models import spotted

PATIENCE = 20  # seconds; only a failing test waits for this long


def bytes_at(address, size):
    return np.frombuffer(ctypes.string_at(address, size), np.uint8)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_large_frame_is_on_its_way_before_all_of_it_is_copied(
    spots, emulator, gpu_backend, streamed
):
    frame = spotted((0, 0, 0, 255), (7, 11, 2, 255), scale=16)[:, ::-1]  # a view, with strides
    copied, upload = [], emulator.do_cuMemcpyHtoDAsync

    def watch(device, host, size, stream):
        if not copied:
            watch.start = host
        copied.append((bytes_at(watch.start, frame.size) == frame.ravel()).mean())
        upload(device, host, size, stream)

    emulator.do_cuMemcpyHtoDAsync = watch
    with Detector(spots, backend=gpu_backend) as detector:
        found = next(detector.stream([frame]))[1] if streamed else detector(frame)
        assert detector._backend._staging.arrays["words"][0] < 200  # not a second time
    assert found.boxes.tolist() == [[1408, 0, 1536, 128], [0, 896, 128, 1024]]
    assert copied[0] < 0.3
    assert copied[-1] == 1


@contextmanager
def stalled_upload(emulator, gpu):
    """A preloader with one frame stuck on the bus until the block ends, and a pool of threads."""
    preloader, synchronize = (
        Preloader(gpu, False, threading.Lock()),
        emulator.do_cuStreamSynchronize,
    )
    stalled, released = threading.Event(), threading.Event()

    def stall_once(stream):
        if not stalled.is_set():
            stalled.set()
            released.wait()
        synchronize(stream)

    emulator.do_cuStreamSynchronize = stall_once
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(preloader, spotted())
        try:
            assert stalled.wait(PATIENCE)
            yield preloader, pool
        finally:
            released.set()
        first.result()
    with gpu:
        preloader.free()


def test_one_cameras_upload_does_not_wait_for_anothers(emulator, gpu):
    frame = spotted((1, 2, 0, 255))
    with stalled_upload(emulator, gpu) as (preloader, pool):
        uploaded = pool.submit(preloader, frame).result(PATIENCE)
        np.testing.assert_array_equal(bytes_at(uploaded.address, frame.size), frame.ravel())
        assert sum(bool(stream.pending) for stream in emulator.streams.values()) == 1


def test_closing_waits_for_an_upload_before_it_frees_its_memory(emulator, gpu):
    def close():
        with gpu:
            preloader.free()

    with stalled_upload(emulator, gpu) as (preloader, pool):
        closing = pool.submit(close)
        threading.Event().wait(0.1)
        assert emulator.memory
        assert not closing.done()
    closing.result()
