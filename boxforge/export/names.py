"""Class names: from the source, from the user, or plain numbers. They are never guessed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from boxforge.errors import ModelError
from boxforge.files import StrPath


def names_of(stored: object, classes: int) -> tuple[str, ...]:
    """The names that a checkpoint holds, as a list or by id; numbers where it holds none."""
    if isinstance(stored, list | tuple):
        stored = dict(enumerate(stored))
    by_id = stored if isinstance(stored, Mapping) else {}
    return tuple(str(by_id.get(index, index)) for index in range(classes))


def given_names(names: StrPath | Sequence[str]) -> tuple[str, ...]:
    """The user's names: a list, or a file with one on each line."""
    if isinstance(names, str | os.PathLike):
        names = [line.strip() for line in read_text(Path(names)).splitlines() if line.strip()]
    return tuple(names)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
