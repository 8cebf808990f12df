"""YOLO9000's tree of classes."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

from boxforge.export.darknet.cfg import Section
from boxforge.files import read_text

CONFIDENCE = 0.5  # Darknet's default for -hier
MAX_DEPTH = 64


class Tree:
    """Siblings are a run of consecutive classes, and share one softmax."""

    def __init__(self, parents: list[int]) -> None:
        runs = [list(run) for _, run in itertools.groupby(range(len(parents)), parents.__getitem__)]
        run_below = {parents[run[0]]: run for run in runs[1:]}
        # Row 0 is the top of the tree, and row n + 1 lies below class n. A leaf has no run.
        below = [runs[0], *(run_below.get(index, []) for index in range(len(parents)))]
        self.first = torch.tensor([run[0] if run else 0 for run in below], device="cpu")
        self.count = torch.tensor([len(run) for run in below], device="cpu")
        self.widths: list[int] = []
        """The longest run at each depth."""
        level = [runs[0]]
        while level and len(self.widths) <= MAX_DEPTH:
            self.widths.append(max(map(len, level)))
            level = [run_below[index] for run in level for index in run if index in run_below]

    def classify(self, logits: Tensor) -> Tensor:
        """Mark with 1 the most specific class that Darknet is sure of. Classes are on axis 1.

        It walks down, taking the likeliest child while the product of the *absolute* probabilities
        along the path stays above `CONFIDENCE`. That counts each ancestor again; Darknet does so.
        """
        row = torch.zeros_like(logits[:, :1], dtype=torch.int64)
        absolute = product = torch.ones_like(logits[:, :1])
        for depth, width in enumerate(self.widths):
            first, count = _look_up(self.first, row), _look_up(self.count, row)
            offsets = torch.arange(width).view(1, -1, 1, 1)
            present = offsets < count
            siblings = logits.gather(1, torch.where(present, first + offsets, first))
            shares = torch.where(present, siblings, -1e30).softmax(dim=1)
            absolute = absolute * shares.amax(dim=1, keepdim=True)
            product = product * absolute
            likeliest = first + shares.argmax(dim=1, keepdim=True) + 1
            sure = (product > CONFIDENCE) & (count > 0)
            row = torch.where(sure, likeliest, row) if depth else likeliest
        return (torch.arange(1, logits.shape[1] + 1).view(1, -1, 1, 1) == row).float()


def read_tree(section: Section, classes: int) -> Tree:
    """Its path is relative to where Darknet ran: usually the folder above the cfg's."""
    named, folder = Path(section.text("tree").replace("\\", "/")), Path(section.origin).parent
    places = [folder / named, folder.resolve().parent / named, named, folder / named.name]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise section.error(f"{named} was not found. Put {named.name} beside the cfg.", "tree")
    parents: list[int] = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if words := line.split():
            known = len(words) == 2 and (words[1] == "-1" or words[1].isdecimal())
            if not known or int(words[1]) >= len(parents):
                raise section.error(
                    f"{path}, line {number}, must be a name and an earlier class's number, or -1.",
                    "tree",
                )
            parents.append(int(words[1]))
    if len(parents) != classes:
        raise section.error(f"{path} has {len(parents)} classes, not {classes}.", "tree")
    if len((tree := Tree(parents)).widths) > MAX_DEPTH:
        raise section.error(f"{path} is more than {MAX_DEPTH} classes deep.", "tree")
    return tree


def _look_up(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(rows.shape)
