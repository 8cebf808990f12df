"""CUDA C++ kernels, their launchers, the thin CUDA layer and the TensorRT plugins."""

NMS = "BoxforgeNMS"
"""The ONNX operator and its plugin. TensorRT's registry is shared, hence the prefix."""

PLUGIN_VERSION = "1"
"""Raise it when a plugin's inputs, outputs, fields or workspace change: old engines then refuse."""
