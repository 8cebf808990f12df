"""Threads that decode and detect. Each takes what is waiting, and never waits for more."""

import queue
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import asdict
from time import perf_counter
from typing import NamedTuple

import cv2

from boxforge.detections import Detections
from boxforge.runtime.detector import Detector
from boxforge.runtime.pictures import Frame, decode
from boxforge.spec import Thresholds

_MOST_THREADS = 8


class Answer(NamedTuple):
    found: Detections
    seconds: dict[str, float]
    """By stage. Those of the detector are for the whole batch."""
    batch: int


class _Job(NamedTuple):
    data: bytes
    thresholds: Thresholds
    arrived: float
    future: Future[Answer]


class _Decoded(NamedTuple):
    job: _Job
    frame: Frame
    seconds: dict[str, float]


class Workers:
    def __init__(self, detector: Detector, most_pixels: int) -> None:
        self._detector, self._most_pixels = detector, most_pixels
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        # On a CPU the network has every core, and decoding beside it would only stall its threads.
        count = 1 if detector.device == "CPU" else min(cv2.getNumberOfCPUs(), _MOST_THREADS)
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, data: bytes, thresholds: Thresholds) -> Future[Answer]:
        self._jobs.put(job := _Job(data, thresholds, perf_counter(), Future()))
        return job.future

    def close(self) -> None:
        """What is waiting is done first."""
        self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while jobs := self._take():
            groups = defaultdict(list)
            for job in jobs:
                if job.future.set_running_or_notify_cancel() and (decoded := self._decode(job)):
                    groups[job.thresholds].append(decoded)
            for group in groups.values():
                self._detect(group)

    def _take(self) -> list[_Job]:
        """Its share of a burst, so that the others decode the rest meanwhile."""
        jobs = [self._jobs.get()]
        share = min(self._jobs.qsize() // len(self._threads) + 1, self._detector.batch_size)
        try:
            while len(jobs) < share and jobs[-1]:
                jobs.append(self._jobs.get_nowait())
        except queue.Empty:
            pass
        if jobs[-1] is None:
            self._jobs.put(None)  # for the next thread, and for this one's next turn
        return [job for job in jobs if job]

    def _decode(self, job: _Job) -> _Decoded | None:
        started = perf_counter()
        try:
            frame = decode(job.data, "The picture", self._most_pixels)
        except Exception as error:
            job.future.set_exception(error)
            return None
        seconds = {"queue": started - job.arrived, "decode": perf_counter() - started}
        return _Decoded(job, frame, seconds)

    def _detect(self, group: list[_Decoded]) -> None:
        thresholds = asdict(group[0].job.thresholds)
        try:
            results = self._detector.batch([each.frame for each in group], **thresholds)
        except Exception as error:
            if len(group) == 1:
                group[0].job.future.set_exception(error)
            else:  # one picture's fault must not fail the others
                for each in group:
                    self._detect([each])
            return
        for each, found in zip(group, results, strict=True):
            seconds = each.seconds | found.stages._asdict()
            each.job.future.set_result(Answer(found, seconds, len(group)))
