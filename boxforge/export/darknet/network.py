"""A whole cfg as a torch module."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from boxforge.export.darknet import early, heads, layers
from boxforge.export.darknet.cfg import Section
from boxforge.export.darknet.layers import Layer, Shape
from boxforge.recipe import MAX_SIDE, Size

MAX_LAYER_VALUES = 1 << 30

LAYERS: dict[str, type[Layer]] = {
    "convolutional": layers.Convolutional,
    "maxpool": layers.MaxPool,
    "avgpool": layers.AvgPool,
    "upsample": layers.Upsample,
    "route": layers.Route,
    "shortcut": layers.Shortcut,
    "scale_channels": layers.ScaleChannels,
    "dropout": layers.Dropout,
    "connected": early.Connected,
    "local": early.Local,
    "reorg": early.Reorg,
    "detection": heads.Detection,
    "region": heads.Region,
    "yolo": heads.Yolo,
}


class Darknet(nn.Module):
    """Takes RGB in 0..1, [batch, 3, height, width], and gives the raw input of each head."""

    def __init__(self, sections: Sequence[Section]) -> None:
        super().__init__()
        self.sections = sections
        net, *rest = sections
        self.size = Size(net.integer("height"), net.integer("width"))
        if max(self.size) > MAX_SIDE:
            raise net.error(f"width and height may be at most {MAX_SIDE}.", "width")
        if net.integer("channels", 3) != 3:
            raise net.error("only networks with channels=3 are supported.", "channels")
        self.letterbox = net.flag("letter_box")
        net.refuse_unread()

        self.shapes = [Shape(3, *self.size)]
        self.steps = [self._build(section) for section in rest]
        self.layers = nn.ModuleList(self.steps)
        self.outputs = [layer for layer in self.steps if isinstance(layer, heads.Output)]
        if not self.outputs:
            raise sections[-1].error("the network has no detection layer. Is it a classifier?")
        for section, layer in zip(rest, self.steps, strict=True):
            if isinstance(layer, heads.Output) and layer.classes != self.outputs[0].classes:
                raise section.error("every head must have the same classes.", "classes")

    def forward(self, images: Tensor, valid_size: Tensor | None = None) -> list[Tensor]:
        needed = {index for layer in self.steps for index in layer.reads[1:]}
        needed |= {layer.reads[0] for at, layer in enumerate(self.steps) if layer.reads[0] != at}
        maps, raws = {0: images}, []
        for index, layer in enumerate(self.layers):
            maps[index + 1] = layer(*(maps[read] for read in self.steps[index].reads))
            if index not in needed:
                del maps[index]
            if isinstance(layer, heads.Output):
                raws.append(maps[index + 1])
        return raws

    def multiple(self) -> int | None:
        """The step in which the input's size may change, or None if it may not."""
        if not all(layer.takes_any_size for layer in self.steps):
            return None
        grids = {shape[1:] for shape in self.shapes} - {(1, 1)}
        grids |= {layer.shape[1:] for layer in self.outputs}
        strides = [
            side / cells for grid in grids for side, cells in zip(self.size, grid, strict=True)
        ]
        if not all(stride.is_integer() for stride in strides):
            return None
        multiple = math.lcm(*map(int, strides))
        return None if any(side % multiple or side == multiple for side in self.size) else multiple

    def _build(self, section: Section) -> Layer:
        if section.kind not in LAYERS:
            raise section.error(f"this section is not supported. These are: {', '.join(LAYERS)}.")
        layer = LAYERS[section.kind](section, self.shapes)
        section.refuse_unread()
        if min(layer.shape) < 1 or math.prod(layer.shape) > MAX_LAYER_VALUES:
            raise section.error(f"its output would be {'x'.join(map(str, layer.shape))}.")
        self.shapes.append(layer.shape)
        return layer
