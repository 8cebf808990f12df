"""What calibration reports."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from boxforge.calib.estimate import Loss, Verdict
from boxforge.graph.int8.plan import PATTERN_NAMES
from boxforge.measure import Comparison
from boxforge.spec import Pattern, RangeMethod


@dataclass(frozen=True)
class LayerResult:
    name: str
    shape: tuple[int, ...]
    share: float
    """Of the multiplications in all weighted layers."""
    points: float | None
    """The AP that it would lose alone, if it had to be ranked."""
    int8: bool
    reason: str | None
    """Why it stays in float."""


@dataclass(frozen=True)
class PatternResult:
    """Its loss and agreement are from the pictures that the search did not use."""

    method: RangeMethod
    share: float
    """Of the work, in INT8."""
    layers: list[LayerResult]
    loss: Loss
    agreement: Comparison | None
    """None if the FP32 model finds nothing above its default score."""


@dataclass(frozen=True)
class Speed:
    """From frame to boxes, on this machine's CPU."""

    float_precision: str
    """The one that a `Detector` takes by default."""
    float_ms: float
    int8_ms: float


@dataclass(frozen=True)
class Calibrated:
    path: Path
    verdict: Verdict
    max_drop: float
    ap: float
    """The FP32 model's, in points: measured with labels, else given or assumed."""
    labelled: bool
    patterns: dict[Pattern, PatternResult]
    searched: int
    held_out: int
    skipped: int
    speed: Speed | None
    """None without a plan for the CPU."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "path": str(self.path)}

    @property
    def summary(self) -> str:
        parts = (
            f"{found.share:.0%} of the work on {PATTERN_NAMES[pattern]}, "
            f"losing {found.loss.points:.2f} points"
            for pattern, found in self.patterns.items()
        )
        how = "measured" if self.labelled else f"estimated for an AP of {self.ap:.3g}"
        return f"{'; '.join(parts)} ({how}). Budget {self.max_drop:g}: {self.verdict}"
