"""An output layout as the user states it, such as "cxcywh objectness classes"."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from boxforge.errors import OptionError
from boxforge.export.family import Cells, Head, corners

_BOXES = ("xyxy", "yxyx", "xywh", "cxcywh")
_FIELDS = (*_BOXES, "objectness", "classes", "background", "score", "class_id")
_MODIFIERS = ("transposed", "relative", "sigmoid", "softmax")
_PRESETS = {
    "yolov5": "cxcywh objectness classes",
    "yolov8": "cxcywh classes transposed",
    "end-to-end": "xyxy score class_id",
}
HELP = (
    f"List the values of a row in order, from {', '.join(_FIELDS)}; then any of "
    f"{', '.join(_MODIFIERS)}. Or name one of {', '.join(_PRESETS)}."
)


@dataclass(frozen=True)
class Layout(Head):
    fields: tuple[str, ...]
    modifiers: frozenset[str]
    classes: int = 0
    canvas: tuple[int, int] = (0, 0)

    @classmethod
    def parse(cls, text: str) -> "Layout":
        spoken = text.lower().replace(",", " ").split()
        words = [word for part in spoken for word in _PRESETS.get(part, part).split()]
        fields = tuple(word for word in words if word not in _MODIFIERS)
        rating = set(fields) - {*_BOXES, "objectness", "background"}
        if unknown := [word for word in fields if word not in _FIELDS]:
            fault = f"has the unknown word {unknown[0]!r}"
        elif len(set(words)) < len(words) or sum(word in _BOXES for word in fields) != 1:
            fault = "must name one kind of box, and nothing twice"
        elif rating not in ({"classes"}, {"score"}, {"score", "class_id"}):
            fault = "must have either classes, or a score with or without a class_id"
        elif "softmax" in words and ("sigmoid" in words or "classes" not in words):
            fault = "can have softmax only with classes, and without sigmoid"
        else:
            return cls(fields, frozenset(words) - set(fields))
        raise OptionError(f"The layout {text!r} {fault}. {HELP}")

    def arrange(self, outputs: list[Tensor]) -> list[Tensor]:
        """All of the outputs side by side, as [batch, values, rows]."""
        parts = [
            output[:, None]
            if output.ndim == 2
            else output
            if "transposed" in self.modifiers
            else output.transpose(1, 2)
            for output in outputs
        ]
        return [torch.cat([part.float() for part in parts], dim=1)]

    def fitted(self, outputs: list[Tensor], names: int | None, canvas: tuple[int, int]) -> "Layout":
        """With its number of classes, once the outputs are known to agree with it."""
        transposed = "transposed" in self.modifiers
        said = f"The outputs have shapes {', '.join(str(list(o.shape)) for o in outputs)}"
        form = "[batch, values, rows]" if transposed else "[batch, rows, values]"
        hint = f"If they are not {form}, {'remove' if transposed else 'add'} `transposed`."
        rows = {o.shape[-1 if transposed else 1] if o.ndim in (2, 3) else 0 for o in outputs}
        if len(rows) != 1 or 0 in rows:
            raise OptionError(f"{said}, but each must have the same rows. {hint}")
        _, width, count = self.arrange(outputs)[0].shape
        others = sum(self._widths().values())
        if "class_id" in self.fields and names is None:
            raise OptionError("A layout with class_id does not show the classes. Give --names.")
        classes = names or (width - others if "classes" in self.fields else 1)
        fitted = replace(self, classes=classes, canvas=canvas)
        if classes < 1 or sum(fitted._widths().values()) != width:
            needed = f"{others + classes}" if names and "classes" in self.fields else f"{others}"
            needed += " and the classes" * (classes < 1)
            raise OptionError(
                f"{said}: {width} values a row, where the layout has {needed}. {hint}"
            )
        if names is None and classes > count:
            raise OptionError(
                f"{said}: {classes} classes for {count} rows. {hint} Else give --names."
            )
        if classes > 1 and not {"classes", "class_id"} & set(self.fields):
            raise OptionError(
                f"A score without a class_id is one class, but there are {names} names."
            )
        return fitted

    def bound(self, values: Tensor) -> Tensor | None:
        if "objectness" not in self.fields:
            return None
        return self._activated(self._split(values)["objectness"])

    def scores(self, cells: Cells) -> Tensor:
        parts = self._split(cells.values)
        if "softmax" in self.modifiers:
            rivals = [parts[name] for name in ("classes", "background") if name in parts]
            scores = torch.cat(rivals, dim=1).softmax(dim=1)[:, : self.classes]
        else:
            scores = self._activated(parts["classes" if "classes" in parts else "score"])
        if "class_id" in parts:
            scores = scores * (parts["class_id"] == torch.arange(float(self.classes))[:, None])
        return scores * self._activated(parts["objectness"]) if "objectness" in parts else scores

    def boxes(self, cells: Cells) -> Tensor:
        kind = next(field for field in self.fields if field in _BOXES)
        a, b, c, d = self._split(cells.values)[kind].unbind(1)
        if kind == "cxcywh":
            boxes = corners(a, b, c, d)
        else:
            edges = (b, a, d, c) if kind == "yxyx" else (a, b, c, d)
            boxes = torch.stack((a, b, a + c, b + d) if kind == "xywh" else edges, dim=2)
        if "relative" in self.modifiers:
            boxes = boxes * torch.tensor(self.canvas[::-1] * 2, dtype=torch.float32)
        return boxes

    def _activated(self, values: Tensor) -> Tensor:
        return values.sigmoid() if self.modifiers & {"sigmoid", "softmax"} else values

    def _widths(self) -> dict[str, int]:
        wide = {"classes": self.classes, **dict.fromkeys(_BOXES, 4)}
        return {field: wide.get(field, 1) for field in self.fields}

    def _split(self, values: Tensor) -> dict[str, Tensor]:
        parts, start = {}, 0
        for field, width in self._widths().items():
            parts[field], start = values[:, start : start + width], start + width
        return parts
