"""What TensorRT-RTX compiles our engines to, beside Ultralytics' export. It needs no GPU.

    python -m benchmarks.engine_plan DATA

The figures are counts from the builder's log, for one 640x640 image on sm_89, and never times.
Mainline TensorRT fuses differently. A kernel is charged the whole of every activation that it
reads or writes, even if it reads only a few channels. Our NMS is charged as two kernels, with all
of its inputs and outputs but not its list of candidates, whose length depends on the image.
Ultralytics' engine ends before NMS, so its figures leave that out.
"""

import math
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from boxforge.graph.packed_input import without_transpose
from boxforge.kernels import tensorrt
from boxforge.recipe import Size
from boxforge.runtime.engine import builder
from boxforge.runtime.model_file import read_model
from boxforge.runtime.options import Compiled, Options

CANVAS = Size(640, 640)
MODELS = ("yolov5n", "YOLOv8s", "YOLO11n")
ITEM_BYTES = {"Int64": 8, "Float": 4, "Int32": 4, "Half": 2, "Int8": 1, "UInt8": 1, "Bool": 1}

_LAYER = re.compile(
    r"Name: (?P<name>.+?), LayerType: (?P<kind>\w+), Inputs: (?P<inputs>.*?)"
    r"(?:Constants: (?P<constants>.*?))?Outputs: (?P<outputs>.*)"
)
_TENSOR = re.compile(r"Dimensions: \[(?P<sides>[\d,]*)\][^}]*?Datatype: (?P<dtype>\w+)")


class Layer(NamedTuple):
    name: str
    kernels: int
    bytes: int
    has_weights: bool


class Counts(NamedTuple):
    kernels: int
    megabytes: float
    without_weights: float

    @classmethod
    def of(cls, layers):
        """Megabytes are rounded up, so that rounding meets no target."""
        return cls(
            sum(layer.kernels for layer in layers),
            math.ceil(sum(layer.bytes for layer in layers) / 1e5) / 10,
            math.ceil(sum(layer.bytes for layer in layers if not layer.has_weights) / 1e5) / 10,
        )


TARGETS = {"yolov5n": Counts(76, 70, 15), "YOLOv8s": Counts(101, 160, 15)}
"""For FP16. The kernels are those of the graph with none of the rewrites."""


def layers_in(log):
    layers = {}  # the log lists them more than once
    for match in _LAYER.finditer(log):
        tensors = _TENSOR.findall(match["inputs"] + match["outputs"])
        if is_plugin := match["kind"] == "custom_layer":  # its workspace is an output of bytes
            tensors = [each for each in tensors if each[1] != "UInt8"]
        size = sum(
            math.prod(map(int, re.findall(r"\d+", sides))) * ITEM_BYTES[dtype]
            for sides, dtype in tensors
        )
        # The constants of a generated kernel are grids and factors, not weights.
        has_weights = match["kind"] != "kgen" and "Dimensions" in (match["constants"] or "")
        if size:
            layers[match["name"]] = Layer(match["name"], 2 if is_plugin else 1, size, has_weights)
    return list(layers.values())


def compiled_layers(model):
    """Build in a child process, which can be given the library path that plugins need."""
    with tempfile.TemporaryDirectory() as name:
        ir.save(model, Path(name, "model.onnx"))
        program = "from benchmarks.engine_plan import _print_log; _print_log('model.onnx')"
        environment = builder._environment(Path(name))
        log = subprocess.check_output([sys.executable, "-c", program], cwd=name, env=environment)
    return layers_in(log.decode())


def _print_log(path):
    from boxforge.kernels import plugins

    trt = tensorrt.load()

    class Printer(trt.ILogger):
        def log(self, severity, message):
            print(message)

    plugins.register()
    compiler = trt.Builder(printer := Printer())
    network, config = compiler.create_network(0), compiler.create_builder_config()
    if not (parser := trt.OnnxParser(network, printer)).parse_from_file(path):
        sys.exit(str(parser.get_error(0)))
    plugins.declare_packed_input(network)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    if compiler.build_serialized_network(network, config) is None:
        sys.exit(f"TensorRT-RTX could not build {path}.")


def ours(path, precision, canvas=CANVAS):
    """The graph that `boxforge build` gives to TensorRT-RTX."""
    model, spec = read_model(path)
    return without_transpose(Compiled.choose(spec, Options(precision, canvas)).lower(model, 1))


def all_in_int8(material, name):
    """The model with every layer that calibration allows in INT8, whatever that costs in AP."""
    from boxforge.calib import calibrate

    if not (path := material.model(name).with_suffix(".tensorrt.onnx")).exists():
        settings = {"max_drop": 100, "method": "minmax", "target": "tensorrt"}
        calibrate(material.model(name), material.calibration[:4], path, **settings)
    return path


def ultralytics_export(checkpoint):
    from benchmarks.contest import new_pool

    with new_pool() as pool:
        return ir.load(pool.submit(_export_in_fp16, checkpoint).result())


def _export_in_fp16(checkpoint):
    from tests.oracles.ultralytics import library

    warnings.simplefilter("ignore")  # the tracer's
    copy = shutil.copy(checkpoint, checkpoint.with_stem("ultralytics-fp16"))
    return library().YOLO(copy).export(format="onnx", half=True, imgsz=CANVAS.height)


def graphs(material, name, quick):
    yield "boxforge FP16", ours(material.model(name), "fp16"), TARGETS.get(name)
    if not quick:
        yield "boxforge INT8", ours(all_in_int8(material, name), "int8"), None
    if name != "yolov5n":  # the ultralytics package does not read its checkpoint
        yield "Ultralytics FP16", ultralytics_export(material.source(name)), None


def main():
    from benchmarks.material import from_command_line

    given, material = from_command_line(__doc__, MODELS)
    if tensorrt.module_name() != tensorrt.RTX:
        sys.exit("This needs TensorRT-RTX, without mainline TensorRT: pip install '.[rtx]'")
    print(f"{tensorrt.version()}, sm_89. These are counts, not times; targets are in brackets.\n")
    print("| Model | Graph | Kernels | MB | In kernels without weights |\n|---|---|--:|--:|--:|")
    for name in given.only:
        for label, model, targets in graphs(material, name, given.quick):
            cells = map(_cell, Counts.of(compiled_layers(model)), targets or [None] * 3)
            print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


def _cell(count, target):
    if target is None:
        return str(count)
    return f"{count} ({target})" if count <= target else f"{count} ({target}: missed)"


if __name__ == "__main__":
    main()
