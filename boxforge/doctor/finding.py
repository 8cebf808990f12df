from collections.abc import Callable
from typing import Literal, NamedTuple

State = Literal["ok", "absent", "FAILED"]


class Finding(NamedTuple):
    topic: str
    state: State
    """What is absent is optional."""
    text: str


def attempt(topic: str, step: Callable[[], object]) -> Finding:
    """Whatever goes wrong belongs in the report."""
    try:
        return Finding(topic, "ok", str(step()))
    except Exception as error:
        return Finding(topic, "FAILED", f"{type(error).__name__}: {error}")
