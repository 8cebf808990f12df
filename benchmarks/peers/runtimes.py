"""A peer's ONNX file on each runtime, as a function from one array to its outputs."""

import onnxruntime


def load(path, runtime):
    """Each runtime is at its defaults, but for "OpenVINO, FP32", which may not take BF16."""
    if runtime == "ONNX Runtime":
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name
        return lambda images: session.run(None, {name: images})
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32"} if runtime == "OpenVINO, FP32" else {}
    compiled = openvino.compile_model(str(path), "CPU", settings)
    return lambda images: compiled(images).to_tuple()


def quantized_by_onnxruntime(path, tensors, kept_in_float=()):
    """Its documented settings for x86: Q/DQ, uint8 activations, 7-bit weights by channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"images": tensor} for tensor in tensors)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        path,
        quantized := path.with_suffix(".int8.onnx"),
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=list(kept_in_float),
    )
    return quantized


def quantized_by_nncf(path, tensors):
    """As YOLOv5 and Ultralytics run it: the mixed preset."""
    import nncf
    import openvino

    source = openvino.Core().read_model(path)
    source.reshape(tensors[0].shape)
    preset = nncf.QuantizationPreset.MIXED
    model = nncf.quantize(source, nncf.Dataset(tensors), preset=preset, subset_size=len(tensors))
    openvino.save_model(model, quantized := path.with_suffix(".int8.xml"), compress_to_fp16=False)
    return quantized
