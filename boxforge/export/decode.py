"""Apply a family's heads to its network's raw outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from boxforge.export.family import Cells, Head


class Decode(nn.Module):
    """Boxes and scores of the chosen cells, then the bound of every head that has one.

    The choice comes in as an input and the bounds go out as outputs, so that tracing meets no shape
    that depends on data. `assemble` joins the two with a Shortlist node.
    """

    def __init__(self, heads: Sequence[Head]) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, raws: list[Tensor], chosen: list[Tensor], valid_size: Tensor) -> list[Tensor]:
        boxes, scores, bounds = [], [], []
        for head, raw, index in zip(self.heads, raws, chosen, strict=True):
            values, columns = raw.flatten(2), raw.shape[-1]
            if (bound := head.bound(values)) is None:
                index = torch.arange(values.shape[2])
            else:
                values = values.index_select(2, index)
                bounds.append(bound)
            row = ((index.float() + 0.5) / columns).floor()
            cells = Cells(values, index.float() - row * columns, row, valid_size.float())
            boxes.append(head.boxes(cells))
            scores.append(head.scores(cells))
        return [torch.cat(boxes, dim=1), torch.cat(scores, dim=2), *bounds]


def every_cell(raws: Sequence[Tensor]) -> list[Tensor]:
    return [torch.arange(raw[0, 0].numel()) for raw in raws]
