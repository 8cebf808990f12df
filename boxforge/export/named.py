"""The papers' networks by name: live, from a state dict, or with random weights for timing."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from boxforge.errors import ModelError
from boxforge.export import darknet
from boxforge.export.darknet.network import Darknet
from boxforge.export.darknet.papers import PAPERS, paper_sections
from boxforge.export.darknet.seeding import seed_weights
from boxforge.export.family import Imported, Request
from boxforge.export.state_dict import fill_from, read_state_dict
from boxforge.recipe import require_choice, require_count
from boxforge.spec import Architecture

SOURCES = f"a state dict with --arch {' | '.join(PAPERS)}"
OPTIONS = ("arch",)


def create_network(arch: Architecture, classes: int | None = None) -> Darknet:
    """A paper's network as a trainable module. By default it has the paper's classes."""
    require_choice("arch", arch, Architecture)
    classes = PAPERS[arch].classes if classes is None else classes
    require_count("classes", classes, 100_000)
    network = Darknet(paper_sections(arch, classes))
    for layer in network.steps:  # torch's default would let the signal die without batch norm
        for part in layer.children():
            leaky = getattr(layer, "activation", None) == "leaky"
            if leaky and isinstance(part, torch.nn.Conv2d | torch.nn.Linear):
                torch.nn.init.kaiming_normal_(part.weight, a=0.1)
    return network


def accepts(request: Request) -> bool:
    return request.arch is not None or isinstance(request.source, Darknet)


def load(request: Request) -> Imported:
    source, arch = request.source, request.arch
    if isinstance(source, Darknet):
        return darknet.imported(copy.deepcopy(source).cpu().float(), source.sections[0].origin)
    assert arch is not None
    if source is None:
        network = _empty(arch, len(request.names) if request.names else None).to_empty(device="cpu")
        imported = darknet.imported(network, arch)
        seed_weights(imported)
        return replace(imported, spec=replace(imported.spec, trained=False))
    if not isinstance(source, Path):
        raise ModelError("With `arch`, the source is a state dict's file, or None.")

    # The last bias grows in a straight line with the classes.
    one, two = (_empty(arch, classes).state_dict() for classes in (1, 2))
    last = next(name for name in reversed(one) if name.endswith("bias"))
    tensors = read_state_dict(source, one)
    extra = (len(tensors[last]) - len(one[last])) // (len(two[last]) - len(one[last]))
    network = _empty(arch, max(1 + extra, 1))
    fill_from(network, tensors, source)
    return darknet.imported(network, arch)


def _empty(arch: Architecture, classes: int | None) -> Darknet:
    with torch.device("meta"):
        return create_network(arch, classes)
