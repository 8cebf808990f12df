"""The graph lowered for TensorRT, run by torch and cuDNN: for a GPU that has no TensorRT."""

from boxforge.errors import needs_extra

with needs_extra("export", "The torch backend"):
    from boxforge.runtime.backends.torch.network import open_on_torch, sees_gpu

__all__ = ["open_on_torch", "sees_gpu"]
