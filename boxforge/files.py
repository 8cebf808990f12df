"""Where caches live, and how a file is written whole or not at all."""

import errno
import functools
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from boxforge.errors import BoxforgeError, ModelError, OptionError

StrPath = str | os.PathLike[str]

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
_COMMENT = re.compile(r"^#.+|\s#\s.*")  # a lone # is a class of characters
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`, or download it again",
    b"<!doctype html": "a web page. Download the file itself",
    b"<html": "a web page. Download the file itself",
}


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, under `$BOXFORGE_CACHE` or the user's cache."""
    from platformdirs import user_cache_path

    folder = Path(os.environ.get("BOXFORGE_CACHE") or user_cache_path("boxforge")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(content: bytes, *settings: object) -> str:
    """A name for what is made from these."""
    made = hashlib.sha256(content)
    made.update(repr(settings).encode())
    return made.hexdigest()[:32]


@functools.cache
def code_digest(*libraries: str) -> str:
    """Identify all of boxforge's code and the versions of `libraries`, for the key of a cache.

    It covers the whole package, because a list of the modules that matter would go out of date.
    """
    from importlib.metadata import distributions

    root = Path(__file__).parent
    files = sorted(file for file in root.rglob("*") if file.suffix in _SOURCE_SUFFIXES)
    versions = [found.version for name in libraries for found in distributions(name=name)]
    return digest(b"".join(map(Path.read_bytes, files)), versions)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    with replacing_together(path) as (draft,):
        yield draft


@contextmanager
def replacing_together(*paths: Path) -> Iterator[list[Path]]:
    drafts = [path.with_name(f".{uuid.uuid4().hex}{path.suffix}") for path in paths]
    try:
        # A place that cannot be written is known before the work is done.
        for draft, path in zip(drafts, paths, strict=True):
            draft.parent.mkdir(parents=True, exist_ok=True)
            mode = path.stat().st_mode | 0o600 if path.is_file() else 0o666  # private stays so
            draft.touch(mode)
        yield drafts
        for draft in drafts:
            with draft.open("ab") as file:
                os.fsync(file.fileno())  # or a power cut could leave it empty, and the old one gone
        with ExitStack() as renames:  # Ctrl-C during one does not stop the next
            for draft, path in zip(drafts, paths, strict=True):
                renames.callback(draft.replace, path)
    except OSError as error:
        ours = error.filename is None or Path(error.filename) in drafts
        if ours and error.errno in _CANNOT_WRITE:
            error.filename = str(paths[0])
        raise
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BoxforgeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Stripped, and without comments or blank ones."""
    lines = (_COMMENT.sub("", line.strip()).strip() for line in read_text(path).splitlines())
    return list(filter(None, lines))


def by_name(folder: Path) -> dict[str, Path]:
    """What is in a folder, by its name without letter case."""
    return {path.name.casefold(): path for path in sorted(folder.glob("*"))}


def in_any_case(path: Path, listing: Callable[[Path], Mapping[str, Path]] = by_name) -> Path:
    """The file that Windows would open for `path`, or else `path`."""
    return path if path.exists() else listing(path.parent).get(path.name.casefold(), path)


def require_downloaded(path: Path) -> None:
    """Name what a failed download leaves in the place of a model."""
    with path.open("rb") as file:
        start = file.read(256).lower()
    faults = (fault for sign, fault in _STAND_INS.items() if start.lstrip().startswith(sign))
    if fault := next(faults, None) if start else "empty. Download or copy it again":
        raise ModelError(f"{path} is {fault}.")


def output_path(path: StrPath, suffix: str, *inputs: object) -> Path:
    """Refuse, before any work is done, an output that would replace something else."""
    output = Path(path)
    if output.is_dir() or output.suffix.lower() != suffix:
        raise OptionError(f"The output {output} must be a file whose name ends in {suffix}.")
    for source in inputs:
        if isinstance(source, str | os.PathLike) and Path(source).resolve() == output.resolve():
            raise OptionError(f"{output} is also an input. Give the output another name.")
    return output
