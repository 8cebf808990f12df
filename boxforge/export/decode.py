"""Apply a family's heads to its network's raw outputs."""

import warnings

import torch
from torch import Tensor, nn

from boxforge.export.family import Cells, Imported


class Decode(nn.Module):
    """Boxes and scores of the chosen cells, then the bound of every head that has one.

    The choice comes in as an input and the bounds go out as outputs, so that tracing meets no shape
    that depends on data. `assemble` joins the two with a Shortlist node.
    """

    def __init__(self, imported: Imported) -> None:
        super().__init__()
        self.heads, self.arrange = imported.heads, imported.arrange

    def everything(self, raws: list[Tensor], valid_size: Tensor) -> list[Tensor]:
        """The boxes and the scores of every cell."""
        return self.forward(*raws, *self.every_cell(raws), valid_size)[:2]

    def every_cell(self, raws: list[Tensor]) -> list[Tensor]:
        return [torch.arange(raw[0, 0].numel()) for raw in self.arrange(raws)]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """The raw outputs, then the chosen cells of each head, then `valid_size`."""
        first = -1 - len(self.heads)
        raws, (*chosen, valid_size) = list(inputs[:first]), inputs[first:]
        boxes, scores, bounds = [], [], []
        for head, raw, index in zip(self.heads, self.arrange(raws), chosen, strict=True):
            values, columns = raw.flatten(2), raw.shape[-1]
            telling = head.telling(_channels(raw))
            told = values if telling is None else values.index_select(1, torch.tensor(telling))
            if (bound := head.bound(told)) is None:
                index = torch.arange(values.shape[2])
            else:
                values = values.index_select(2, index)
                bounds.append(bound)
            row = ((index.float() + 0.5) / columns).floor()
            cells = Cells(values, index.float() - row * columns, row, valid_size.float())
            boxes.append(head.boxes(cells))
            scores.append(head.scores(cells))
        return [torch.cat(boxes, dim=-2), torch.cat(scores, dim=2), *bounds]


def _channels(raw: Tensor) -> int:
    """The tracer warns of any size that becomes a number, but this one never changes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return int(raw.shape[1])
