"""Darknet's output sections. Each passes its input on, and says how to read it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boxforge.export.anchors import AnchorHead, doubled_and_squared
from boxforge.export.darknet.cfg import Section
from boxforge.export.darknet.layers import Layer, Shape
from boxforge.export.family import Head


class Output(Layer):
    head: Head

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.classes = section.integer("classes", 20)
        canvas = earlier[0]
        self.stride = (canvas.height / self.shape.height, canvas.width / self.shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def read_anchors(self, section: Section) -> Tensor:
        """[anchors, 2], on the CPU even while the network is only being measured."""
        count, values = section.integer("num", 1), section.numbers("anchors")
        if len(values) != 2 * count or min(values) <= 0:
            raise section.error(
                f"num={count} calls for {2 * count} positive anchor values, not {len(values)}.",
                "anchors",
            )
        return torch.tensor(values, device="cpu").view(-1, 2)

    def require_filters(self, section: Section, anchors: int) -> None:
        needed = anchors * (5 + self.classes)
        if self.shape.channels != needed:
            raise section.error(
                f"{anchors} anchors and {self.classes} classes need filters={needed} in the layer "
                f"before this one, which has {self.shape.channels}."
            )


class Yolo(Output):
    """YOLOv3 and v4: anchors in pixels, picked by `mask`; a sigmoid for each class."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        anchors = self.read_anchors(section)
        mask = section.integers("mask", ",".join(map(str, range(len(anchors)))))
        if not all(0 <= index < len(anchors) for index in mask):
            raise section.error(f"mask must pick from the {len(anchors)} anchors.", "mask")
        self.require_filters(section, len(mask))
        anchors, reach = torch.stack([anchors[i] for i in mask]), section.number("scale_x_y", 1)
        if section.flag("new_coords"):  # the convolution before it applies the sigmoid
            self.head = AnchorHead(
                anchors, self.stride, reach, torch.clone, doubled_and_squared, torch.clone
            )
        else:
            self.head = AnchorHead(anchors, self.stride, reach)
