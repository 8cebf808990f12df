"""The layers that only YOLOv1 and v2 use. Each ties the network to its layout in memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxforge.export.darknet.cfg import Section
from boxforge.export.darknet.layers import (
    ACTIVATIONS,
    Layer,
    Shape,
    bias_and_statistics,
    read_activation,
)


class Connected(Layer):
    takes_any_size = False

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        outputs, normalize = section.integer("output", 1), section.flag("batch_normalize")
        self.linear = nn.Linear(math.prod(self.shape), outputs, bias=not normalize)
        self.norm = nn.BatchNorm1d(outputs) if normalize else nn.Identity()
        self.activation = read_activation(section, "logistic")
        self.shape = Shape(outputs, 1, 1)
        self.stored_transposed = False

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.norm(self.linear(x.flatten(1))))[:, :, None, None]

    def stored(self) -> list[Tensor]:
        bias, *statistics = bias_and_statistics(self.linear, self.norm)
        weight = self.linear.weight
        return [bias, weight.T if self.stored_transposed else weight, *statistics]


class Local(Layer):
    """A convolution with weights of its own at each position."""

    takes_any_size = False

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        filters, self.size = section.integer("filters", 1), section.integer("size", 1)
        self.stride, self.pad = section.integer("stride", 1), section.integer("pad", 0, least=0)
        if self.pad and (self.pad, self.size) != (1, 3):
            raise section.error(
                "Darknet pads this layer consistently only for size=3, pad=1.", "pad"
            )
        sides = [(n + 2 * self.pad - self.size) // self.stride + 1 for n in self.shape[1:]]
        inputs, self.shape = self.shape.channels * self.size**2, Shape(filters, *sides)
        positions = max(self.shape.height, 0) * max(self.shape.width, 0)
        self.weight = nn.Parameter(torch.empty(positions, inputs, filters))
        self.bias = nn.Parameter(torch.zeros(filters, positions))
        nn.init.normal_(self.weight, std=math.sqrt(2 / inputs))
        self.activation = read_activation(section, "logistic")

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (self.pad,) * 4)
        down, across = ((side - 1) * self.stride + 1 for side in self.shape[1:])
        taps = [
            x[:, :, row : row + down : self.stride, column : column + across : self.stride]
            for row in range(self.size)
            for column in range(self.size)
        ]
        patches = torch.stack(taps, dim=2).flatten(1, 2).flatten(2)  # [batch, inputs, positions]
        products = torch.bmm(patches.permute(2, 0, 1), self.weight).permute(1, 2, 0)
        return ACTIVATIONS[self.activation](products + self.bias).reshape(-1, *self.shape)

    def stored(self) -> list[Tensor]:
        return [self.bias, self.weight.transpose(1, 2)]


class Reorg(Layer):
    """Not space-to-depth: Darknet reads the input's memory as if it had the output's shape."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.stride = stride = section.integer("stride", 1)
        channels, height, width = self.shape
        if channels % stride**2 or height % stride or width % stride:
            raise section.error(f"{channels}x{height}x{width} does not divide by it.", "stride")
        self.shape = Shape(channels * stride**2, height // stride, width // stride)

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels, height, width), stride = x.shape, self.stride
        x = x.reshape(batch, -1, stride, width, stride).permute(0, 2, 4, 1, 3)
        return x.reshape(batch, channels * stride**2, height // stride, width // stride)
