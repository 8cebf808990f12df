"""Darknet's layers as torch modules, each built from its cfg section."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxforge.export.darknet.cfg import Section


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": F.silu,
    "mish": F.mish,
}


class Layer(nn.Module):
    """Takes the previous layer's output, or those of the layers that `reads` lists.

    `earlier` is the shape of every output so far, the picture's first.
    """

    takes_any_size = True

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__()
        self.reads = [len(earlier) - 1]
        self.shape = earlier[-1]
        """Of this layer's output, at the cfg's own size."""

    def stored(self) -> list[Tensor]:
        """Its tensors, in the order and layout of the weights file."""
        return []


class Convolutional(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        channels, height, width = self.shape
        filters, size = section.integer("filters", 1), section.integer("size", 1)
        groups, dilation = section.integer("groups", 1), section.integer("dilation", 1)
        if channels % groups or filters % groups:
            raise section.error(
                f"groups={groups} must divide both {channels} inputs and {filters} filters.",
                "groups",
            )
        padding = section.integer("padding", 0, least=0)
        padding = (size // 2 if section.flag("pad") else padding) * (dilation if size > 1 else 1)
        strides = _strides(section)
        normalize = section.flag("batch_normalize") | section.flag("cbn")
        self.conv = nn.Conv2d(
            channels, filters, size, strides, padding, dilation, groups, bias=not normalize
        )
        self.norm = nn.BatchNorm2d(filters) if normalize else nn.Identity()
        self.activation = read_activation(section, "logistic")
        reach = dilation * (size - 1) + 1
        self.shape = Shape(filters, *_slid((height, width), reach, strides, 2 * padding))

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.norm(self.conv(x)))

    def stored(self) -> list[Tensor]:
        bias, *statistics = bias_and_statistics(self.conv, self.norm)
        return [bias, *statistics, self.conv.weight]


class MaxPool(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.strides = _strides(section)
        self.size = section.integer("size", section.integer("stride", 1))
        total = section.integer("padding", self.size - 1, least=0)
        self.before, self.after = total // 2, total - total // 2
        if self.after >= self.size:
            raise section.error(f"padding={total} leaves windows with no input.", "padding")
        sides = self.shape[1:]
        self.shape = Shape(self.shape.channels, *_slid(sides, self.size, self.strides, total))
        # Where the window moves by its own size, padding after is only a rounding up.
        self.rounds_up = (self.before, self.size, self.strides) == (0, 2, (2, 2)) and total == 1

    def forward(self, x: Tensor) -> Tensor:
        if self.rounds_up:
            return F.max_pool2d(x, self.size, self.strides, ceil_mode=True)
        if self.before == self.after <= self.size // 2:
            return F.max_pool2d(x, self.size, self.strides, self.before)
        # A copy of the edge never wins against the edge, whereas a zero could.
        x = F.pad(x, (self.before, self.after) * 2, mode="replicate")
        return F.max_pool2d(x, self.size, self.strides)


class AvgPool(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.shape = Shape(self.shape.channels, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(dim=(2, 3), keepdim=True)


class Upsample(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.factor, self.scale = section.integer("stride", 2), section.number("scale", 1)
        channels, height, width = self.shape
        self.shape = Shape(channels, height * self.factor, width * self.factor)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=self.factor, mode="nearest")
        return x if self.scale == 1 else x * self.scale


class Route(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.reads = _references(section, "layers", earlier)
        self.groups = section.integer("groups", 1)
        self.group = section.integer("group_id", 0, least=0)
        parts = _same_grid(section, "layers", [earlier[index] for index in self.reads])
        if self.group >= self.groups or any(part.channels % self.groups for part in parts):
            raise section.error("groups must divide the channels and exceed group_id.", "groups")
        self.shape = Shape(sum(part.channels for part in parts) // self.groups, *parts[0][1:])

    def forward(self, *parts: Tensor) -> Tensor:
        if self.groups > 1:
            widths = [part.shape[1] // self.groups for part in parts]
            parts = tuple(
                x.narrow(1, self.group * n, n) for x, n in zip(parts, widths, strict=True)
            )
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


class Shortcut(Layer):
    """Adds the channels that its inputs have in common with the previous layer."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.reads += _references(section, "from", earlier)
        self.widths = [earlier[index].channels for index in self.reads[1:]]
        _same_grid(section, "from", [earlier[index] for index in self.reads])
        if section.text("weights_type", "none") != "none":
            raise section.error("weighted shortcuts are not supported.", "weights_type")
        self.activation = read_activation(section, "linear")

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        channels = self.shape.channels
        for other, width in zip(others, self.widths, strict=True):
            if width == channels:
                x = x + other
            elif width > channels:
                x = x + other[:, :channels]
            else:
                x = torch.cat([x[:, :width] + other, x[:, width:]], dim=1)
        return ACTIVATIONS[self.activation](x)


class ScaleChannels(Layer):
    """The last step of squeeze-and-excitation."""

    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.reads += _references(section, "from", earlier)
        gains, self.shape = self.shape, earlier[self.reads[-1]]
        if len(self.reads) != 2 or gains != (self.shape.channels, 1, 1):
            raise section.error("the previous layer must give one value for each channel.", "from")
        self.activation = read_activation(section, "linear")

    def forward(self, gains: Tensor, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x * gains)


class Dropout(Layer):
    def __init__(self, section: Section, earlier: Sequence[Shape]) -> None:
        super().__init__(section, earlier)
        self.probability = min(max(section.number("probability", 0.5), 0), 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability) if self.training else x


def bias_and_statistics(weighted: nn.Module, norm: nn.Module) -> list[Tensor]:
    """The bias; then, with batch norm, the scale, mean and variance."""
    if isinstance(norm, nn.Identity):
        return [weighted.get_parameter("bias")]
    statistics = (norm.get_buffer("running_mean"), norm.get_buffer("running_var"))
    return [norm.get_parameter("bias"), norm.get_parameter("weight"), *statistics]


def read_activation(section: Section, default: str) -> str:
    name = section.text("activation", default).lower()
    if name not in ACTIVATIONS:
        raise section.error(
            f"activation={name} is not supported. These are: {', '.join(ACTIVATIONS)}.",
            "activation",
        )
    return name


def _strides(section: Section) -> tuple[int, int]:
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


def _slid(sides: Sequence[int], reach: int, strides: Sequence[int], padding: int) -> list[int]:
    return [(n + padding - reach) // step + 1 for n, step in zip(sides, strides, strict=True)]


def _references(section: Section, key: str, earlier: Sequence[Shape]) -> list[int]:
    """Darknet counts from the first layer, or back from this one. We count from the picture."""
    indices = [n + 1 if n >= 0 else len(earlier) + n for n in section.integers(key)]
    if not all(1 <= index < len(earlier) for index in indices):
        raise section.error(f"{key}={section.text(key)} names no earlier layer.", key)
    return indices


def _same_grid(section: Section, key: str, shapes: list[Shape]) -> list[Shape]:
    if len({shape[1:] for shape in shapes}) > 1:
        sizes = " and ".join(f"{shape.height}x{shape.width}" for shape in shapes)
        raise section.error(
            f"it joins maps of different sizes, {sizes}. Check {key}, and that the network's "
            "width and height are multiples of 32.",
            key,
        )
    return shapes
