"""CUDA C++ kernels, their launchers, the thin CUDA layer and the TensorRT plugins."""

PLUGIN_VERSION = "3"
"""Raise it when a plugin's inputs, outputs, fields or workspace change: old engines then refuse."""
