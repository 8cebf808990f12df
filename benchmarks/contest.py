"""Entrants take turns on the same frames, each in a process of its own, and must find the same."""

import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks import keep_peers_offline

_opened, _warm = {}, set()


class Entrant(NamedTuple):
    name: str
    opener: str
    """`module:function` under `benchmarks.peers`."""
    options: dict
    first_on_path: str | None = None


class Outcome(NamedTuple):
    ms: float
    """For a picture: the median over the turns of each turn's mean."""
    tail: float
    """p99 over p50 of its calls."""
    found: list
    running: str
    """The backend and precision that boxforge chose."""


def new_pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence)


def _silence():
    keep_peers_offline()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # peers chatter


def _open(entrant, batch):
    module, function = entrant.opener.split(":")
    opener = getattr(import_module(f"benchmarks.peers.{module}"), function)
    _opened[entrant.name] = opener(batch=batch, **entrant.options)


def _turn(name, frames, batch, score, seconds):
    detect = _opened[name]
    time.sleep(0.15)  # until the last entrant's threads stop spinning
    batches = [frames[start : start + batch] for start in range(0, len(frames), batch)]
    if (name, frames[0].shape, score) not in _warm:
        for each in batches:
            detect(each, score)  # some compile or search for each new shape
        getattr(detect, "warm_up", list)(frames)
    detect(batches[-1], score)
    _warm.add((name, frames[0].shape, score))
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        found = []
        for each in batches:
            started = time.perf_counter()
            found += detect(each, score)
            times.append((time.perf_counter() - started) / len(each))
    return times, [tuple(map(np.asarray, each)) for each in found], getattr(detect, "running", "")


class Contest:
    def __init__(self, entrants, batch, turns=3, seconds=0.2):
        self.batch, self._turns, self._seconds = batch, turns, seconds
        self._pools, self.not_run = {}, {}
        for entrant in entrants:
            pool = new_pool()
            path = [sys.path[0], *filter(None, [entrant.first_on_path]), *sys.path[1:]]
            with mock.patch.object(sys, "path", path):  # the new process starts with a copy
                opening = pool.submit(_open, entrant, batch)
            if error := opening.exception():
                self.not_run[entrant.name] = f"{type(error).__name__}: {error}".splitlines()[0]
                pool.shutdown()
            else:
                self._pools[entrant.name] = pool

    def run(self, frames, score, names=None):
        turns = {name: [] for name in self._pools if names is None or name in names}
        for _ in range(self._turns):
            for name, own in turns.items():
                arguments = name, frames, self.batch, score, self._seconds
                own.append(self._pools[name].submit(_turn, *arguments).result())
        return {name: _outcome(own) for name, own in turns.items()}

    def close(self):
        for pool in self._pools.values():
            pool.shutdown()


def _outcome(turns):
    middle, high = np.percentile([each for times, *_ in turns for each in times], [50, 99])
    mean = statistics.median(statistics.mean(times) for times, *_ in turns)
    return Outcome(mean * 1000, high / middle, *turns[-1][1:])


def agreement(first, second, overlap=0.9):
    """The share of each side's 50 best boxes that the other has too, in class and place."""
    from boxforge.overlap import iou

    sought = matched = 0
    for pair in zip(first, second, strict=True):
        for (boxes, scores, classes), (others, _, their_classes) in (pair, pair[::-1]):
            best = np.argsort(-scores)[:50]
            twins = iou(boxes[best, None], others.reshape(-1, 4)) >= overlap
            matched += (twins & (classes[best, None] == their_classes)).any(axis=1).sum()
            sought += len(best)
    return matched / sought if sought else None
