"""Run several images through a session at once.

A detector's small layers keep one core busy better than they keep many, and the caller can
meanwhile use the results, or build the next trial's graph.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import cv2
import onnx_ir as ir

from boxforge.runtime.backends.onnxruntime import open_session

Result = TypeVar("Result")

_MOST_AT_ONCE = 4  # each run holds its own activations


def shared_session(model: ir.Model, simulate: bool = False) -> Any:
    """A session for `in_parallel`. Its callers and its own threads together fill the cores."""
    threads = cv2.getNumberOfCPUs() - _callers() + 1
    return open_session(model, simulate=simulate, spin=False, threads=threads)


def in_parallel(
    run: Callable[..., Result], arguments: Iterable[tuple[Any, ...]], ahead: int = 4
) -> Iterator[Result]:
    """Like `starmap`, on threads. It holds at most `ahead` results that have not been asked for."""
    pool = ThreadPoolExecutor(_callers(), "boxforge calibration")
    try:
        running: deque[Future[Result]] = deque()
        for each in arguments:
            running.append(pool.submit(run, *each))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _callers() -> int:
    return min(cv2.getNumberOfCPUs(), _MOST_AT_ONCE)
