"""Darknet's output sections. Each gives a raw output, and the `Head` that reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from boxforge.export.anchors import AnchorHead, doubled_and_squared
from boxforge.export.darknet.cfg import Section
from boxforge.export.darknet.layers import Layer, Shape
from boxforge.export.darknet.tree import read_tree
from boxforge.export.family import Cells, Head, corners


class Output(Layer):
    head: Head

    def __init__(self, section: Section, earlier: Sequence[Shape], classes: int = 20) -> None:
        super().__init__(section, earlier)
        self.classes = section.integer("classes", classes)
        if section.integer("coords", 4) != 4:
            raise section.error("only coords=4 is supported.", "coords")

    def forward(self, x: Tensor) -> Tensor:
        return x


class Anchored(Output):
    def read_anchors(self, section: Section) -> Tensor:
        """[anchors, 2], on the CPU even while the network is only being measured."""
        count, values = section.integer("num", 1), section.numbers("anchors")
        if len(values) != 2 * count or min(values) <= 0:
            raise section.error(
                f"num={count} calls for {2 * count} positive anchor values, not {len(values)}.",
                "anchors",
            )
        return torch.tensor(values, device="cpu").view(-1, 2)

    def plain_head(self, section: Section, canvas: Shape, anchors: Tensor) -> AnchorHead:
        needed = len(anchors) * (5 + self.classes)
        if self.shape.channels != needed:
            raise section.error(
                f"{len(anchors)} anchors and {self.classes} classes need filters={needed} in the "
                f"layer before this one, which has {self.shape.channels}."
            )
        stride = (canvas.height / self.shape.height, canvas.width / self.shape.width)
        return AnchorHead(anchors, stride)


class Yolo(Anchored):
    """YOLOv3 and v4: anchors in pixels, picked by `mask`; a sigmoid for each class."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        anchors = self.read_anchors(section)
        mask = section.integers("mask", ",".join(map(str, range(len(anchors)))))
        if not all(0 <= index < len(anchors) for index in mask):
            raise section.error(f"mask must pick from the {len(anchors)} anchors.", "mask")
        head = self.plain_head(section, earlier[0], torch.stack([anchors[i] for i in mask]))
        if section.flag("new_coords"):  # the convolution before it applies the sigmoid
            head = replace(
                head, activate=torch.clone, size=doubled_and_squared, classify=torch.clone
            )
        self.head = replace(head, reach=section.number("scale_x_y", 1))


class Region(Anchored):
    """YOLOv2 and YOLO9000: anchors in cells; a softmax over the classes, or a tree of them."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        head = self.plain_head(section, earlier[0], self.read_anchors(section))
        if section.flag("softmax"):
            head = replace(head, classify=partial(torch.softmax, dim=1))
        if "tree" in section.entries:
            head = replace(head, classify=read_tree(section, self.classes).classify)
        self.head = replace(head, anchors=head.anchors * head.anchors.new_tensor(head.stride[::-1]))


class Detection(Output):
    """YOLOv1. Its input is three blocks: every cell's classes, then confidences, then boxes."""

    takes_any_size = False

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier, classes=1)
        side, boxes = section.integer("side", 7), section.integer("num", 1)
        given, self.shape = math.prod(self.shape), Shape(self.classes + 5 * boxes, side, side)
        if given != math.prod(self.shape):
            raise section.error(
                f"side={side}, num={boxes} and {self.classes} classes need "
                f"output={math.prod(self.shape)} in the layer before this one, which has {given}."
            )
        self.blocks = [side * side * width for width in (self.classes, boxes, 4 * boxes)]
        self.head = GridHead(
            self.classes, boxes, side, section.flag("softmax"), section.flag("sqrt"), earlier[0][1:]
        )

    def forward(self, x: Tensor) -> Tensor:
        """As a map, [batch, classes + 5 * boxes, side, side]: the paper's 7x7x30."""
        blocks = torch.split(x.flatten(1), self.blocks, dim=1)
        by_cell = [torch.unflatten(block, 1, (*self.shape[1:], -1)) for block in blocks]
        return torch.cat(by_cell, dim=3).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class GridHead(Head):
    """Each cell holds its classes, a confidence for each box, then each box. None is activated."""

    classes: int
    boxes_per_cell: int
    side: int
    softmax: bool
    roots: bool
    """Sizes are given as square roots."""
    canvas: tuple[int, int]

    def scores(self, cells: Cells) -> Tensor:
        classes = cells.values[:, : self.classes]
        classes = classes.softmax(dim=1) if self.softmax else classes
        confidences = cells.values[:, self.classes : self.classes + self.boxes_per_cell]
        return (classes[:, :, None] * confidences[:, None]).flatten(2)

    def boxes(self, cells: Cells) -> Tensor:
        values = cells.values[:, self.classes + self.boxes_per_cell :]
        x, y, width, height = torch.unflatten(values, 1, (-1, 4)).unbind(2)
        if self.roots:
            width, height = width * width, height * height
        down, across = self.canvas
        x, y = (x + cells.column) * (across / self.side), (y + cells.row) * (down / self.side)
        return corners(x, y, width * across, height * down)
