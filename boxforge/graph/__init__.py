"""ONNX passes, one to a file. None of them needs torch."""
