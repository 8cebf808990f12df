"""Measuring a detector: against labels, against another, and against the clock."""

from boxforge.measure.accuracy import Accuracy, evaluate
from boxforge.measure.comparison import Comparison, compare
from boxforge.measure.latency import Latency, measure_latency

__all__ = ["Accuracy", "Comparison", "Latency", "compare", "evaluate", "measure_latency"]
