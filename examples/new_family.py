"""A family that boxforge does not know: a point detector in the manner of FCOS."""

import torch
from torch import nn

from boxforge.export import Head, Imported, export_model
from boxforge.recipe import Recipe, Size
from boxforge.spec import Spec, Thresholds

NAMES, STRIDE = ("rust", "dent"), 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 4 + len(NAMES), STRIDE, STRIDE)  # load yours here

    def forward(self, images, valid_size):
        return [self.body(images)]  # one raw output for each head


class PointHead(Head):
    def scores(self, cells):  # cells.values is [batch, channels, cells]
        return cells.values[:, 4:].sigmoid()

    def boxes(self, cells):
        left, top, right, bottom = cells.values[:, :4].exp().unbind(1)
        x, y = cells.column + 0.5, cells.row + 0.5
        return torch.stack([x - left, y - top, x + right, y + bottom], dim=2) * STRIDE


recipe = Recipe(Size(256, 256), "letterbox", multiple=STRIDE)
spec = Spec("points", NAMES, recipe, Thresholds(score=0.3, iou=0.6))
print(export_model(Imported(Network(), [PointHead()], spec), "points.onnx").agreement)
