"""INT8 accuracy beside ONNX Runtime's quantizer and NNCF: `python -m benchmarks.int8 DATA`.

Each tool calibrates the same exported network on the same pictures of `coco-calib`, without labels,
and is then scored on `coco-val` through the same preprocessing, decoding and NMS. A draw is 96 of
the 128 pictures in a seeded order. NNCF's rows need the `peers` extra.
"""

import argparse
import logging
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks import keep_peers_offline
from benchmarks.peers import runtimes
from boxforge import Detector
from boxforge.calib import calibrate
from boxforge.calib.sample import gather
from boxforge.export import export_model
from boxforge.graph.int8.layers import last_layers, weighted_layers
from boxforge.measure import evaluate
from boxforge.runtime.backends.base import Outputs
from boxforge.runtime.backends.onnxruntime import open_session
from boxforge.runtime.model_file import read_model

MODELS = ("yolov5n.pt", "yolo-fastest-1.1.weights", "yolo-fastest-1.1-xl.weights")


def network_of(model):
    """The bare network, which is what a peer quantises; and a model of the rest."""
    whole, _ = read_model(model)
    graph, layers = whole.graph, weighted_layers(whole.graph)
    raws = [layer.output for layer in layers if layer in last_layers(graph, layers)]
    for raw in raws:
        raw.dtype = ir.DataType.FLOAT
    network = ir.convenience.extract(graph, graph.inputs[:1], raws)
    network.opset_imports.pop("boxforge")
    rest = ir.convenience.extract(graph, [*graph.inputs, *raws], graph.outputs)
    used = [f for f in whole.functions.values() if f.name != "Int8Plan"]
    version = whole.ir_version
    return ir.Model(network, ir_version=version), ir.Model(rest, ir_version=version, functions=used)


def onnx_runtime_quantizer(network, tensors):
    session = open_session(str(runtimes.quantized_by_onnxruntime(network, tensors)))
    return lambda images: session.run(None, {"images": images})


def nncf_quantizer(network, tensors):
    keep_peers_offline()
    import openvino

    quantized = str(runtimes.quantized_by_nncf(network, tensors))
    compiled = openvino.compile_model(quantized, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda images: compiled(images).to_tuple()


def with_network(model, run, raw_names, tail):
    """A detector whose network is a peer's."""
    detector = Detector(model, backend="onnxruntime", size=read_model(model)[1].recipe.size)
    backend = detector._backend

    def infer():
        raws = dict(zip(raw_names, run(backend.feeds["images"]), strict=True))
        return Outputs(*tail.run(None, backend.feeds | raws))

    backend.infer = infer
    return detector


def measure(source, data, folder, draws, peer_draws):
    model = export_model(
        data / "weights" / source, folder / "m.onnx", names=data / "weights/coco.names"
    ).path
    spec = read_model(model)[1]
    recipe, pictures = spec.recipe, sorted((data / "coco-calib").rglob("*.jpg"))
    bare, rest = network_of(model)
    ir.save(bare, network := folder / "network.onnx")
    raw_names, tail = [raw.name for raw in bare.graph.outputs], open_session(rest)
    peers = {"ONNX Runtime's quantizer": onnx_runtime_quantizer}
    peers |= {"NNCF": nncf_quantizer} if find_spec("nncf") else {}

    def ap(detector):
        return 100 * evaluate(detector, data / "coco-val", data / "coco-val/instances.json").ap

    full, losses = ap(Detector(model, backend="onnxruntime", size=recipe.size)), {}
    for draw in range(draws):
        chosen = [pictures[index] for index in np.random.default_rng(draw).permutation(128)[:96]]
        started = time.perf_counter()
        result = calibrate(model, chosen, folder / "int8.onnx")
        print(
            f"{source}, draw {draw}: {time.perf_counter() - started:.0f} s, "
            f"{result.speed.float_ms / result.speed.int8_ms:.2f}x on this CPU; {result.summary}",
            flush=True,
        )
        for backend in ("simulation", "onnxruntime", "openvino"):
            int8 = Detector(result.path, backend=backend, precision="int8", size=recipe.size)
            losses.setdefault(f"boxforge, {backend}", []).append(full - ap(int8))
        for pattern, found in result.patterns.items():
            estimate = found.loss.points * full / result.ap
            losses.setdefault(f"  estimated, {pattern}", []).append(estimate)
        if draw < peer_draws:
            tensors = [
                s.feeds(spec)["images"] for s in gather(chosen, spec, recipe.size, folder).usable
            ]
            for name, quantize in peers.items():
                detector = with_network(model, quantize(network, tensors), raw_names, tail)
                losses.setdefault(name, []).append(full - ap(detector))
    print(f"{source}: FP32 AP {full:.2f}; points lost, mean and by draw")
    for name, values in losses.items():
        print(f"  {name:26} {np.mean(values):6.2f}   {np.round(values, 2).tolist()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--peer-draws", type=int, default=3)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in given.models:
        with tempfile.TemporaryDirectory() as temporary:
            measure(name, given.data, Path(temporary), given.draws, given.peer_draws)
