"""Losses of AP, with their intervals, and the verdict on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from boxforge.calib.observe import Array

SHARE_LOST_PER_DRIFT = 1.15
"""The share of its AP that a model loses is about this times its drift. See docs/int8.md."""
ASSUMED_AP = 40.0
LEAST_FOR_A_VERDICT = 24

Verdict = Literal["met", "inconclusive", "missed"]

_PARTS, _STUDENT_T = 12, 1.796  # one-sided 95%, with 11 degrees of freedom


@dataclass(frozen=True)
class Loss:
    """In points of AP. Each bound holds with 95% confidence, over the choice of pictures."""

    points: float
    low: float
    high: float
    pictures: int

    def verdict(self, budget: float) -> Verdict:
        if self.pictures < LEAST_FOR_A_VERDICT:
            return "inconclusive"
        return "met" if self.high <= budget else "missed" if self.low > budget else "inconclusive"

    def __str__(self) -> str:
        return f"{self.points:.2f} points ({self.low:.2f} to {self.high:.2f})"


def from_drift(drifts: Array, evidence: Array, ap: float) -> Loss:
    def points(chosen: Sequence[int]) -> float:
        drift = drifts[list(chosen)].sum() / max(evidence[list(chosen)].sum(), 1e-9)
        return float(min(SHARE_LOST_PER_DRIFT * drift, 1) * ap)

    loss = jackknife(points, len(drifts))
    return Loss(loss.points, max(loss.low, 0), loss.high, loss.pictures)


def jackknife(points: Callable[[Sequence[int]], float], pictures: int) -> Loss:
    """Leaves out one run of neighbouring pictures at a time, which suits video frames too."""
    everything = np.arange(pictures)
    parts = np.array_split(everything, min(_PARTS, pictures))
    partial = [points(np.delete(everything, part).tolist()) for part in parts]
    whole, margin = (
        points(everything.tolist()),
        _STUDENT_T * math.sqrt((len(parts) - 1) * np.var(partial)),
    )
    return Loss(whole, whole - margin, whole + margin, pictures)
