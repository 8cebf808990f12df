"""YOLOv5's own model, letterbox and NMS, from a checkout of it that is first on the path."""

import cv2
import numpy as np
import onnx
import torch

from benchmarks.peers import runtimes


def yolov5(weights, batch, runtime, work=None, calibration=(), device="cpu"):
    from models.yolo import Detect
    from utils.augmentations import letterbox
    from utils.general import non_max_suppression, scale_boxes

    def prepare(frames):
        tight = runtime == "torch" and len({frame.shape for frame in frames}) == 1
        images = np.stack([letterbox(frame, 640, auto=tight)[0] for frame in frames])
        planes = np.ascontiguousarray(images.transpose(0, 3, 1, 2)[:, ::-1])
        return torch.from_numpy(planes).to(device).to(dtype).div_(255)

    dtype = torch.float32 if device == "cpu" else torch.float16
    checkpoint = torch.load(weights, "cpu", weights_only=False)  # the test data's own file
    model = checkpoint["model"].float().fuse().eval().to(device, dtype)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Upsample):
            layer.recompute_scale_factor = None
        if isinstance(layer, Detect):
            layer.export = True
    if runtime == "torch":
        network = model
    elif runtime == "compiled":
        network = torch.compile(model, mode="reduce-overhead")
    else:
        path = work / f"yolov5-{batch}.onnx"
        if not path.exists():
            example = (torch.zeros(batch, 3, 640, 640),)
            model(*example)
            torch.onnx.export(model, example, path, input_names=["images"], dynamo=False)
        tensors = [prepare([cv2.imread(str(each))] * batch).numpy() for each in calibration]
        run = _exported(path, runtime, tensors)

        def network(images):
            return [torch.from_numpy(run(images.numpy())[0])]

    @torch.inference_mode()
    def detect(frames, score):
        images = prepare(frames)
        results = non_max_suppression(network(images)[0], score, 0.45)
        for frame, rows in zip(frames, results, strict=True):
            scale_boxes(images.shape[2:], rows[:, :4], frame.shape)
        return [(r[:, :4], r[:, 4], r[:, 5]) for r in (rows.cpu().numpy() for rows in results)]

    return detect


def _exported(path, runtime, tensors):
    if tensors and runtime == "OpenVINO":
        path = runtimes.quantized_by_nncf(path, tensors)
    elif tensors:  # its decoding must stay in float, or every score is zero
        head = [node.name for node in onnx.load(path).graph.node if "model.24" in node.name]
        path = runtimes.quantized_by_onnxruntime(path, tensors, head)
    return runtimes.load(path, runtime)
