"""What one of our operators says of itself. Plugins, graph passes and torch all work from this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from typing_extensions import Self

Shape = tuple[Any, ...]
"""Sides that are not integers stand for sizes that are not known yet, and are only passed on."""


class Buffer(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Operator(ABC):
    """Its fields are the ONNX node's attributes and the plugin's fields."""

    name: ClassVar[str]
    """TensorRT's registry is shared, so each starts with Boxforge."""
    file: ClassVar[str]

    @classmethod
    def from_fields(cls, values: Mapping[str, Sequence[float]]) -> Self:
        """From sequences, as TensorRT gives even single numbers."""
        given: dict[str, Any] = {}
        for field in fields(cls):
            if (numbers := values.get(field.name)) is not None:
                single: Any = {int: int, float: float}.get(field.type)  # type: ignore[arg-type]
                given[field.name] = single(numbers[0]) if single else tuple(map(float, numbers))
        return cls(**given)

    def input_type(self, index: int) -> str | None:
        """None for a map, which is FP16 or FP32. All of an operator's maps have one type."""
        return "float32"

    def is_channels_last(self, index: int) -> bool:
        """Whether this input lies in memory as [batch, height, width, `pitch`]."""
        return False

    @abstractmethod
    def output_types(self, inputs: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def output_shapes(self, inputs: Sequence[Shape]) -> list[Shape]: ...

    def workspace_bytes(self, inputs: Sequence[Shape]) -> int:
        return 0

    @abstractmethod
    def enqueue(
        self, inputs: Sequence[Buffer], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        """The first call loads the kernels. Later ones only launch, and so can be captured."""


def pitch(channels: int, dtype: str) -> int:
    """Values from one pixel to the next, as in TensorRT's formats HWC8 (FP16) and HWC (FP32)."""
    return channels + -channels % 8 if dtype == "float16" else channels


def offsets(*sizes: int) -> list[int]:
    """Where each part of a workspace starts, aligned for 16-byte loads, and then where it ends."""
    return [0, *accumulate(size + -size % 16 for size in sizes)]
