"""Run a model on the emulated device with mainline TensorRT's own classes. It has no builder."""

import sys

import pytest
import tensorrt_lean_bindings

from boxforge import Detector
from boxforge.kernels import tensorrt
from boxforge.runtime.engine import builder
from tests import emulator
from tests.models import spotted

patch = pytest.MonkeyPatch()
patch.setitem(sys.modules, "tensorrt", tensorrt_lean_bindings)
patch.setattr(tensorrt, "module_name", lambda: tensorrt.MAINLINE)
patch.setattr(builder, "compile_plan", lambda model, order: b"a plan")
emulator.install(patch)
with Detector(sys.argv[1], batch=2) as detector:
    found = detector.batch([spotted(), spotted((1, 2, 0, 255))])[1]
    print(detector.backend, found.names, found.boxes.tolist())
