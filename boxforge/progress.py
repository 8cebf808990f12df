"""Progress of long jobs, on standard error: a bar on a terminal, and a log line elsewhere."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")


def track(items: Sequence[Item], doing: str) -> Iterable[Item]:
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        log.info("%s (%d)", doing, len(items))
        return items
    import rich.console
    import rich.progress

    return rich.progress.track(items, f"{doing:28}", console=rich.console.Console(stderr=True))
