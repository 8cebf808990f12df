"""Tensors from a training checkpoint, under whatever the training code wrapped them in."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from boxforge.errors import ModelError
from boxforge.export.checkpoint import load_checkpoint

log = logging.getLogger(__name__)


def read_state_dict(path: Path, wanted: Collection[str]) -> dict[str, Tensor]:
    """The tensors named `wanted`, from below the one prefix that has them all.

    Entries of the checkpoint ("model") and wrappers ("module.", "_orig_mod.") are both prefixes.
    Of several complete sets the averaged one is taken, as it is the one that training evaluates.
    """
    try:
        content = (
            load_file(path) if path.suffix.lower() == ".safetensors" else load_checkpoint(path)
        )
    except SafetensorError as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}") from error
    tensors = _flattened(content, "")
    wanted = [name for name in wanted if not name.endswith("num_batches_tracked")]
    ends = (wanted[0], wanted[-1])
    prefixes = {name.removesuffix(end) for name in tensors for end in ends if name.endswith(end)}
    lacking = {p: [name for name in wanted if p + name not in tensors] for p in sorted(prefixes)}
    complete = [prefix for prefix, names in lacking.items() if not names]
    if not complete:
        names = min(lacking.values(), key=len, default=wanted)
        raise ModelError(
            f"{path} lacks {len(names)} of the network's {len(wanted)} tensors, first {names[0]}. "
            "Check that it is a state dict of this architecture."
        )
    averaged = [prefix for prefix in complete if "ema" in prefix.lower()]
    prefix, *others = averaged or complete
    if others:
        raise ModelError(
            f"{path} holds several sets of weights: {', '.join([prefix, *others])}. "
            "Save the one that you want on its own."
        )
    if len(complete) > 1:
        log.info("Taking the averaged weights, under %s", prefix.rstrip("."))
    return {name: tensors[prefix + name] for name in wanted}


def fill_from(network: nn.Module, tensors: Mapping[str, Tensor], origin: Path) -> None:
    """Fill a network that was built on the meta device."""
    for name, own in network.to_empty(device="cpu").state_dict().items():
        if name not in tensors:
            own.zero_()  # batch norm's count of batches
        elif tensors[name].shape != own.shape:
            raise ModelError(
                f"In {origin}, {name} is {list(tensors[name].shape)}, "
                f"but this architecture has {list(own.shape)}."
            )
        else:
            own.copy_(tensors[name])


def _flattened(content: object, prefix: str, depth: int = 8) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {prefix.removesuffix("."): content}
    entries = content.items() if isinstance(content, Mapping) and depth else ()
    nested = (_flattened(value, f"{prefix}{key}.", depth - 1) for key, value in entries)
    return {name: tensor for part in nested for name, tensor in part.items()}
