"""One INT8 plan, and the two Q/DQ patterns that it becomes: TensorRT's and ONNX Runtime's."""
