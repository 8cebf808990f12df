"""How a picture becomes a network's input: where it lands on the canvas, and in which units."""

import numbers
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from boxforge.errors import OptionError

MAX_SIDE = 8192

Resize = Literal["stretch", "letterbox", "darknet_letterbox", "shortest_edge", "torchvision"]
Interpolation = Literal["half_pixel", "aligned_corners", "antialiased", "unrounded"]
Channels = Literal["rgb", "bgr"]
Encoding = Literal[Channels, "nv12", "yuyv"]
"""How a caller's array holds its colours."""
Triple = tuple[float, float, float]
SizeLike = int | str | tuple[int, int]


class Size(NamedTuple):
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    @classmethod
    def parse(cls, size: SizeLike) -> "Size":
        """From `640`, `"640"`, `"384x640"` or `(384, 640)`. The height comes first."""
        text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
        if match := re.fullmatch(r"\s*(\d{1,5})\s*(?:[x\u00d7]\s*(\d{1,5})\s*)?", text.lower()):
            parsed = cls(int(match[1]), int(match[2] or match[1]))
            if min(parsed) >= 1 and max(parsed) <= MAX_SIDE:
                return parsed
        raise OptionError(
            f"The size {size!r} must be N or HxW, such as 640 or 384x640, "
            f"with sides from 1 to {MAX_SIDE}."
        )


class Placement(NamedTuple):
    """Where one picture lies on the canvas."""

    picture: Size
    resized: Size
    top: int
    left: int
    canvas: Size


@dataclass(frozen=True)
class Recipe:
    """The network's input is `(pixel - mean) / std`, with pixels in 0..255."""

    size: Size
    resize: Resize = "letterbox"
    interpolation: Interpolation = "half_pixel"
    multiple: int | None = None
    """The canvas may be any multiple of this. With None, the network takes `size` alone."""
    channels: Channels = "rgb"
    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (255.0, 255.0, 255.0)
    fill: Triple = (114.0, 114.0, 114.0)
    """The padding's pixel value."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", Size.parse(self.size))
        require_choice("resize", self.resize, Resize)
        require_choice("interpolation", self.interpolation, Interpolation)
        require_choice("channels", self.channels, Channels)
        for name in ("mean", "std", "fill"):
            values = tuple(map(float, getattr(self, name)))
            if len(values) != 3 or not all(abs(value) < 1e6 for value in values):
                raise OptionError(f"{name} must be three numbers, one for each channel.")
            object.__setattr__(self, name, values)
        if min(self.std) < 1 or 0 < max(self.mean) < 1:
            raise OptionError(
                f"mean {self.mean} and std {self.std} must be in pixel values, 0..255. "
                "If yours are for pixels in 0..1, multiply both by 255."
            )
        if self.multiple is not None:
            require_count("multiple", self.multiple, MAX_SIDE)
        self.canvas(None)

    def __str__(self) -> str:
        how = f"{self.resize} to {self.size}, {self.interpolation} interpolation"
        return f"{how.replace('_', ' ')}, {self.channels.upper()}"

    @cached_property
    def normalisation(self) -> tuple[tuple[float, ...], ...]:
        """Scale, shift and padding, each by channel: the input is `pixel * scale - shift`."""
        channels = zip(self.mean, self.std, self.fill, strict=True)
        terms = ((1 / std, mean / std, (fill - mean) / std) for mean, std, fill in channels)
        return tuple(zip(*terms, strict=True))

    @property
    def is_8_bit(self) -> bool:
        """Whether the canvas holds only whole pixel values before it is normalised."""
        whole_fill = self.resize == "stretch" or all(value in range(256) for value in self.fill)
        return self.interpolation != "unrounded" and whole_fill

    @property
    def only_canvas(self) -> Size | None:
        """The one that every picture gets, unless each gets its own."""
        fills = self.multiple is None or self.resize in ("stretch", "darknet_letterbox")
        return self.size if fills else None

    def canvas(self, size: SizeLike | None) -> Size:
        """The fixed canvas for a requested size, if the network can take it."""
        if size is None and self.resize == "torchvision":  # its size limits only the picture
            return self._tight(self.size)
        canvas = self.size if size is None else Size.parse(size)
        if self.multiple is None:
            if canvas != self.size:
                raise OptionError(f"This network takes only {self.size}, not {canvas}.")
        elif (rounded := _round_up(canvas, self.multiple)) != canvas:
            raise OptionError(
                f"This network needs sides that are multiples of {self.multiple}, "
                f"so {canvas} does not fit. Try {rounded}."
            )
        return canvas

    def place(self, picture: Size, canvas: Size | None = None) -> Placement:
        """Lay a picture on `canvas`, or on the one that the source's own predictor would use."""
        if canvas is None and self.multiple is None:
            canvas = self.size
        bounds = canvas or self.size
        if self.resize == "stretch":
            return Placement(picture, bounds, 0, 0, bounds)
        if self.resize == "shortest_edge":
            resized = _by_shortest_edge(picture, min(self.size), max(self.size))
            # Its own rounding is kept on any canvas that it fills to within a pixel.
            if canvas and min(canvas[0] - resized[0], canvas[1] - resized[1]) not in (0, 1):
                resized = _fit(picture, canvas)
            return Placement(picture, resized, 0, 0, canvas or self._tight(resized))
        if self.resize == "torchvision":
            resized = _as_torchvision(picture, min(self.size), max(self.size))
            if canvas and (resized.height > canvas.height or resized.width > canvas.width):
                resized = _fit(picture, canvas)
            return Placement(picture, resized, 0, 0, canvas or self._tight(resized))
        if self.resize == "darknet_letterbox":
            resized, canvas = _fit_truncating(picture, bounds), bounds
        else:
            resized = _fit(picture, bounds)
            canvas = canvas or self._tight(resized)
        top, left = (canvas.height - resized.height) // 2, (canvas.width - resized.width) // 2
        return Placement(picture, resized, top, left, canvas)

    def _tight(self, resized: Size) -> Size:
        return _round_up(resized, self.multiple or 1)


def require_choice(name: str, value: object, choices: object) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise OptionError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")


def require_count(name: str, value: object, most: int) -> None:
    if not (isinstance(value, numbers.Integral) and 1 <= int(value) <= most):
        raise OptionError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")


def _round_up(size: Size, multiple: int) -> Size:
    return Size(size.height + -size.height % multiple, size.width + -size.width % multiple)


def _fit(picture: Size, bounds: Size) -> Size:
    scale = min(bounds.height / picture.height, bounds.width / picture.width)
    return Size(max(round(picture.height * scale), 1), max(round(picture.width * scale), 1))


def _fit_truncating(picture: Size, bounds: Size) -> Size:
    if bounds.width * picture.height < bounds.height * picture.width:
        return Size(max(picture.height * bounds.width // picture.width, 1), bounds.width)
    return Size(bounds.height, max(picture.width * bounds.height // picture.height, 1))


def _by_shortest_edge(picture: Size, shortest: int, longest: int) -> Size:
    """DETR's rule, with the rounding that transformers gives it."""
    short, long = sorted(picture)
    target = longest * short / long if long / short * shortest > longest else shortest
    if round(target) == short:
        return picture
    short, long = max(round(target), 1), int(target * long / short)
    return Size(short, long) if picture.height <= picture.width else Size(long, short)


def _as_torchvision(picture: Size, shortest: int, longest: int) -> Size:
    scale = min(shortest / min(picture), longest / max(picture))
    return Size(max(int(picture.height * scale), 1), max(int(picture.width * scale), 1))
