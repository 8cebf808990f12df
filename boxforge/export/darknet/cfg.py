"""Darknet's cfg format. Every key must be read or known not to matter; none is passed over."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from boxforge.errors import ModelError
from boxforge.export.darknet import keys

log = logging.getLogger(__name__)

MAX_SECTIONS = 4096
MAX_NUMBER = 1 << 24

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}
_ALIASES |= {"conn": "connected"}


class Entry(NamedTuple):
    text: str
    line: int


@dataclass
class Section:
    kind: str
    origin: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def error(self, message: str, key: str | None = None) -> ModelError:
        line = self.entries[key].line if key in self.entries else self.line
        return ModelError(f"{self.origin}, line {line}, [{self.kind}]: {message}")

    def text(self, key: str, default: str | None = None) -> str:
        self._read.add(key)
        if key in self.entries:
            return self.entries[key].text
        if default is None:
            raise self.error(f"{key} is missing.")
        return default

    def numbers(self, key: str, default: str | None = None) -> list[float]:
        text = self.text(key, default)
        try:
            values = [float(part) for part in text.rstrip(", \t").split(",")]
        except ValueError:
            raise self.error(f"{key} must hold numbers, not {text!r}.", key) from None
        if not all(abs(value) <= MAX_NUMBER for value in values):
            raise self.error(f"{key}={text} is past the limit of {MAX_NUMBER:,}.", key)
        return values

    def integers(self, key: str, default: str | None = None) -> list[int]:
        values = self.numbers(key, default)
        if not all(value.is_integer() for value in values):
            raise self.error(f"{key} must hold whole numbers, not {self.text(key)!r}.", key)
        return [int(value) for value in values]

    def number(self, key: str, default: float) -> float:
        value, *more = self.numbers(key, str(default))
        if more:
            raise self.error(f"{key} must be one number, not {self.text(key)!r}.", key)
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value, *more = self.integers(key, None if default is None else str(default))
        if more or value < least:
            raise self.error(f"{key} must be one whole number, at least {least}.", key)
        return value

    def flag(self, key: str) -> bool:
        return bool(self.integer(key, 0, least=0))

    def refuse_unread(self) -> None:
        harmless = keys.TRAINING | (keys.TRAINING_IN_NET if self.kind == "net" else set())
        for key, entry in self.entries.items():
            if key in self._read or key in harmless or (key in keys.SWITCHES and entry.text == "0"):
                continue
            raise self.error(
                f"{key}={entry.text} is not supported, and ignoring it could change the boxes. "
                "If it is misspelt or only affects training, remove the line.",
                key,
            )


def parse_cfg(text: str, origin: str) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.partition("#")[0].partition(";")[0].strip()
        if not line:
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        key = key.lower()
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip().lower()
            sections.append(Section(_ALIASES.get(kind, kind), origin, number))
        elif not (equals and key and sections):
            raise ModelError(
                f"{origin}, line {number}: expected [section], or key=value inside one, "
                f"not {line[:60]!r}."
            )
        elif key in sections[-1].entries:
            first = sections[-1].entries[key].line
            fault = f"{origin}, line {number}: {key} is already set on line {first}."
            if key not in keys.TRAINING:  # the authors' own cfgs repeat `batch`
                raise ModelError(f"{fault} Darknet uses the first; remove one of them.")
            log.warning("%s It affects only training.", fault)
        else:
            sections[-1].entries[key] = Entry(value, number)
        if len(sections) > MAX_SECTIONS:
            raise ModelError(f"{origin} has more than {MAX_SECTIONS} sections.")
    if not sections or sections[0].kind != "net":
        raise ModelError(f"{origin} is not a Darknet cfg: it must start with a [net] section.")
    return sections
