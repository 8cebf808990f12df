"""Measuring a detector."""

from boxforge.measure.latency import Latency, measure_latency

__all__ = ["Latency", "measure_latency"]
