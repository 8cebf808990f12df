"""What one would write alone: torch's stock export on a stock runtime, or the module itself."""

import functools
import warnings

import cv2
import numpy as np
import torch

from benchmarks.peers import runtimes
from benchmarks.peers.opencv import suppress
from boxforge.export import create_network
from boxforge.export.darknet import load as load_darknet
from boxforge.export.family import Request
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from tests.oracles.rcnn import as_tensor, read_checkpoint


def _exported(network, batch, size, folder):
    if not (path := folder / f"plain-{batch}.onnx").exists():
        torch.onnx.export(network.eval(), (torch.zeros(batch, 3, *size),), path, verbose=False)
    return path


def darknet(weights, batch, runtime, work):
    """The network alone is exported. NumPy decodes only the rows whose objectness passes."""
    imported = load_darknet(Request(weights))
    size = imported.spec.recipe.size
    run = runtimes.load(_exported(imported.network, batch, size, work), runtime)
    anchors = [head.anchors.numpy() / size[::-1] for head in imported.heads]

    def decode(raw, anchors, score):
        raw = raw.reshape(len(anchors), -1, *raw.shape[1:])
        anchor, row, column = (raw[:, 4] > np.log(score / (1 - score))).nonzero()
        values = raw[anchor, :, row, column]
        likely = 1 / (1 + np.exp(-values))
        centres = (likely[:, :2] + np.column_stack([column, row])) / raw.shape[:1:-1]
        sizes = np.exp(values[:, 2:4]) * anchors[anchor]
        return np.hstack([centres, sizes, likely[:, 5:] * likely[:, 4:5]])

    def detect(frames, score):
        raws, found = run(cv2.dnn.blobFromImages(frames, 1 / 255, size[::-1], swapRB=True)), []
        for frame, *maps in zip(frames, *raws, strict=True):
            rows = np.vstack([decode(*head, score) for head in zip(maps, anchors, strict=True)])
            found.append(suppress(rows[:, :4], rows[:, 4:], frame, score, 0.45))
        return found

    return detect


def fast_yolo(checkpoint, batch, runtime):
    (network := create_network("fast-yolo")).load_state_dict(torch.load(checkpoint))
    run = runtimes.load(_exported(network, batch, (448, 448), checkpoint.parent), runtime)
    cells = np.indices((7, 7))[::-1].reshape(2, 1, 49)

    def detect(frames, score):
        (raws,) = run(cv2.dnn.blobFromImages(frames, 1 / 255, (448, 448), swapRB=True))
        found = []
        for frame, raw in zip(frames, raws.reshape(-1, 30, 49), strict=True):
            boxes = raw[22:].reshape(2, 4, 49).swapaxes(0, 1)
            centred = np.concatenate([(boxes[:2] + cells) / 7, boxes[2:] ** 2]).reshape(4, -1).T
            scores = (raw[:20, None] * raw[20:22]).reshape(20, -1).T
            found.append(suppress(centred, scores, frame, score, 0.4))
        return found

    return detect


def stock_faster_rcnn(checkpoint, arch, batch, runtime):
    """Its threshold is frozen into the file, and it takes one image."""

    @functools.cache
    def exported(score):
        if not (path := checkpoint.with_suffix(f".stock-{score}.onnx")).exists():
            model = read_checkpoint(arch, checkpoint).eval()
            model.roi_heads.score_thresh, example = score, as_tensor(probe(Size(480, 640)))
            free = {"input_names": ["image"], "dynamic_axes": {"image": [1, 2]}}
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(model, ([example],), path, dynamo=False, **free)
        return runtimes.load(path, runtime)

    def one(frame, score):
        boxes, labels, scores = exported(score)(
            cv2.dnn.blobFromImage(frame, 1 / 255, swapRB=True)[0]
        )
        return boxes, scores, labels - 1

    one(probe(Size(480, 640)), 0.25)  # a runtime that cannot take it fails now
    return lambda frames, score: [one(frame, score) for frame in frames]


def torchvision_faster_rcnn(checkpoint, arch, batch, device, compiled=False):
    model = read_checkpoint(arch, checkpoint).eval().to(device, memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    if compiled:  # what follows the backbone has shapes that depend on the data
        model.backbone = torch.compile(model.backbone, mode="reduce-overhead")

    @torch.inference_mode()
    @torch.autocast(device, torch.float16, enabled=device != "cpu")
    def detect(frames, score):
        model.roi_heads.score_thresh = score
        images = [torch.from_numpy(f).to(device).flip(2).permute(2, 0, 1) / 255 for f in frames]
        rows = ({name: each.cpu().numpy() for name, each in r.items()} for r in model(images))
        return [(each["boxes"], each["scores"], each["labels"] - 1) for each in rows]

    return detect
