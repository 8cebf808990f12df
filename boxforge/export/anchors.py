"""The anchor-based head that YOLO has used from v2 to v7, in each of its dialects."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from boxforge.export.family import Cells, Head


def doubled_and_squared(activated: Tensor) -> Tensor:
    return (activated * 2).square()


@dataclass(frozen=True)
class AnchorHead(Head):
    """Each cell holds, for each anchor in turn: x, y, width, height, objectness, the classes."""

    anchors: Tensor
    """[anchors, 2]: width and height in the canvas's pixels."""
    stride: tuple[float, float]
    """Pixels from one cell to the next: down, across."""
    reach: float = 1.0
    """How many cells wide the range of a centre is."""
    activate: Callable[[Tensor], Tensor] = torch.sigmoid
    """For the centre and the objectness."""
    size: Callable[[Tensor], Tensor] = torch.exp
    """From raw values to multiples of the anchor."""
    classify: Callable[[Tensor], Tensor] = torch.sigmoid
    """From raw values, [batch, classes, anchors, cells], to values of at most 1."""
    count: int = field(init=False)
    """Of the anchors. A tracer would make a tensor of their length."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", len(self.anchors))

    def telling(self, channels: int) -> range:
        return range(4, channels, channels // self.count)

    def bound(self, values: Tensor) -> Tensor:
        return self.activate(values)

    def scores(self, cells: Cells) -> Tensor:
        values = self._by_anchor(cells.values).transpose(1, 2)
        return (self.classify(values[:, 5:]) * self.activate(values[:, 4:5])).flatten(2)

    def boxes(self, cells: Cells) -> Tensor:
        values = self._by_anchor(cells.values)
        origin = torch.stack([cells.column, cells.row]) - (self.reach - 1) / 2
        offset = self.activate(values[:, :, :2]) * self.reach
        centre = (offset + origin) * torch.tensor(self.stride[::-1])[:, None]
        half = self.size(values[:, :, 2:4]) * (self.anchors[:, :, None] / 2)
        return torch.cat([centre - half, centre + half], dim=2).transpose(2, 3).flatten(1, 2)

    def _by_anchor(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], self.count, -1, values.shape[2])
