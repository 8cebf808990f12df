"""Class names: from the source, from the user, or plain numbers. They are never guessed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from boxforge.files import StrPath, read_lines


def names_of(stored: object, classes: int) -> tuple[str, ...]:
    """The names that a checkpoint holds, as a list or by id; numbers where it holds none."""
    if isinstance(stored, list | tuple):
        stored = dict(enumerate(stored))
    by_id = stored if isinstance(stored, Mapping) else {}
    return tuple(str(by_id.get(index, index)) for index in range(classes))


def given_names(names: StrPath | Sequence[str]) -> tuple[str, ...]:
    """The user's names: a list, or a file with one on each line."""
    if isinstance(names, str | os.PathLike):
        names = read_lines(Path(names))
    return tuple(names)
