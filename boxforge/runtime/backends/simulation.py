"""The very graph that TensorRT would be given, on a CPU: for its accuracy, not its speed.

Q/DQ is carried out as written. Each FP16 result is rounded to FP16, and overflows as FP16 does.
"""

from pathlib import Path

import onnx_ir as ir

from boxforge.graph.operators import attach_functions
from boxforge.graph.tail import declare_outputs
from boxforge.graph.widen import simulate_half
from boxforge.runtime.backends.onnxruntime import SessionBackend, open_session
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options


class SimulationBackend(SessionBackend):
    name = "simulation"
    dense = True

    def __init__(self, path: Path, options: Options) -> None:
        lowered, compiled = lowered_with_functions(path, options, logit_nms=True)
        simulate_half(lowered)
        session = open_session(lowered, simulate=True)
        super().__init__(session, compiled.spec, compiled.canvas, compiled.batch)
        self.precision = compiled.precision


def lowered_with_functions(
    path: Path, options: Options, logit_nms: bool = False
) -> tuple[ir.Model, Compiled]:
    """The graph for a GPU, with each plugin's function in its place."""
    model, spec = read_model(path)
    compiled = Compiled.choose(spec, options)
    batch = None if compiled.batch > 1 else 1
    lowered = compiled.lower(model, batch, half_input=False, logit_nms=logit_nms)
    declare_outputs(lowered.graph, "batch", None)
    attach_functions(lowered, dense=True)
    return lowered, compiled
