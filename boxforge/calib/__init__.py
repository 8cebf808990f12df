"""INT8 under a budget of accuracy. It needs neither a GPU nor torch."""

from boxforge.calib.calibration import calibrate
from boxforge.calib.result import Calibrated

__all__ = ["Calibrated", "calibrate"]
