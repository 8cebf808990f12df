"""Ultralytics' own exports, through its own predictor."""

import shutil
from functools import partialmethod

import cv2

from tests.oracles.ultralytics import library


def ultralytics(
    checkpoint, batch, form=None, data=None, device="cpu", held_to_fp32=False, **predicting
):
    yolo = library().YOLO
    cv2.setNumThreads(0)  # as a plain import of it leaves them
    if held_to_fp32:
        _hold_openvino_to_fp32()
    if form:
        own = checkpoint.with_stem(f"{form}-{batch}-{'int8' if data else 'float'}")
        exporting = {"int8": True, "data": data} if data else {"half": device != "cpu"}
        if not (record := own.with_suffix(".exported")).exists():
            model = yolo(shutil.copy(checkpoint, own))
            record.write_text(
                str(model.export(format=form, batch=batch, device=device, **exporting))
            )
        checkpoint = record.read_text()
    model = yolo(checkpoint, task="detect")

    def detect(frames, score):
        results = model.predict(frames, conf=score, device=device, verbose=False, **predicting)
        return [(b.xyxy, b.conf, b.cls) for b in (each.boxes.cpu().numpy() for each in results)]

    return detect


def _hold_openvino_to_fp32():
    """Left alone it would take BF16 on a CPU that has it."""
    import openvino

    def compile_model(core, real, *arguments, config=None, **options):
        config = {**(config or {}), "INFERENCE_PRECISION_HINT": "f32"}
        return real(core, *arguments, config=config, **options)

    openvino.Core.compile_model = partialmethod(compile_model, openvino.Core.compile_model)
