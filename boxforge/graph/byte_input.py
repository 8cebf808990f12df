"""Let a model take 8-bit pixels, and normalise them itself.

The host then writes a quarter of the bytes, and the runtime folds the scale into the first layer.
"""

import numpy as np
import onnx_ir as ir

from boxforge.graph.edit import append
from boxforge.recipe import Recipe
from boxforge.spec import PIXELS


def take_bytes(model: ir.Model, recipe: Recipe) -> None:
    """The normalised tensor keeps the input's name, by which an INT8 plan knows it."""
    graph = model.graph
    images = graph.inputs[0]
    pixels = ir.val(PIXELS, ir.DataType.UINT8, images.shape)
    scale, shift, _ = np.array(recipe.normalisation, np.float32).reshape(3, 1, 3, 1, 1)
    normalised = append(graph, "Mul", append(graph, "Cast", pixels, to=ir.DataType.FLOAT), scale)
    if shift.any():
        normalised = append(graph, "Sub", normalised, shift)
    images.replace_all_uses_with(normalised)
    graph.inputs[0] = pixels
    normalised.name = images.name
    graph.sort()
