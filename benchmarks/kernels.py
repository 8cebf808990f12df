"""Our NMS beside torchvision's, on one GPU in one run: `python -m benchmarks.kernels`.

Both start from candidates in device memory and end with the best 300 in device memory. Each call
is timed from the host and waited for, since torchvision must wait in any case.
"""

import statistics
import time

import numpy as np
import torch
import torchvision

from boxforge.kernels import cuda, nms
from boxforge.spec import THRESHOLD_INPUTS, Thresholds, output_layout

CLASSES = 80
THRESHOLDS = Thresholds(score=0.0, iou=0.45)


def median_microseconds(call, runs=200):
    times = []
    for _ in range(runs + 20):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[20:]) * 1e6


def scene(candidates, classes):
    """About ten candidates around each object, as a detector gives them."""
    random = np.random.default_rng(candidates)
    objects = max(candidates // 10, 1)
    owner = random.integers(0, objects, candidates)
    centres = random.uniform(0, 640, (objects, 2))[owner] + random.normal(0, 4, (candidates, 2))
    halves = random.uniform(8, 80, (objects, 2))[owner] * random.uniform(0.9, 1.1, (candidates, 2))
    boxes = np.float32(np.hstack([centres - halves, centres + halves]))
    scores = np.float32(random.permutation(candidates) + 1) / candidates
    return boxes, scores, random.integers(0, classes, objects)[owner]


def compare(candidates, classes, resources, device="cuda", runs=200):
    boxes, scores, labels = (torch.tensor(a, device=device) for a in scene(candidates, classes))
    dense = scores.new_zeros(classes, candidates).scatter_(0, labels[None], scores[None])
    problem = nms.Problem(1, classes, candidates, THRESHOLDS.max_detections)
    inputs = [boxes, dense] + [
        torch.tensor([getattr(THRESHOLDS, name)], dtype=getattr(torch, kind), device=device)
        for name, kind in THRESHOLD_INPUTS.items()
    ]
    outputs = {
        name: boxes.new_empty((1, *shape), dtype=getattr(torch, kind))
        for name, (kind, shape) in output_layout(problem.slots).items()
    }
    workspace, stream = resources.device_memory(problem.workspace_bytes()), resources.stream()
    addresses = [[tensor.data_ptr() for tensor in side] for side in (inputs, outputs.values())]
    cuda.call("cuCtxSynchronize")
    nms.load()
    graph = resources.capture(stream, lambda: nms.enqueue(problem, *addresses, workspace, stream))

    def ours():
        cuda.launch_graph(graph, stream)
        cuda.synchronize(stream)

    def theirs():
        kept = torchvision.ops.batched_nms(boxes, scores, labels, THRESHOLDS.iou)
        cuda.call("cuCtxSynchronize")
        return kept[: problem.slots]

    times = median_microseconds(ours, runs), median_microseconds(theirs, runs)
    return *times, outputs["scores"][0, : outputs["count"][0]].equal(scores[theirs()])


def main():
    gpu, resources = cuda.open_device(0), cuda.Resources()
    print(f"{gpu.name}; microseconds, median")
    print("candidates  classes  boxforge  torchvision  ratio  same boxes")
    with gpu:
        for classes in (1, CLASSES):
            for candidates in (10, 100, 1000, 3000, 10_000, 30_000):
                ours, theirs, same = compare(candidates, classes, resources)
                times = f"{ours:9.1f} {theirs:12.1f} {theirs / ours:5.1f}x"
                print(f"{candidates:10} {classes:8} {times}  {same}")
                resources.free()


if __name__ == "__main__":
    main()
