"""Darknet: a `.cfg` and its `.weights`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from boxforge.errors import ModelError
from boxforge.export.darknet import keys
from boxforge.export.darknet.cfg import Section, parse_cfg
from boxforge.export.darknet.network import Darknet
from boxforge.export.darknet.weights import load_weights
from boxforge.export.family import Imported, Request
from boxforge.export.names import names_of, read_text
from boxforge.recipe import Recipe
from boxforge.spec import Spec, Thresholds

log = logging.getLogger(__name__)

SOURCES = "Darknet weights (.weights) with their .cfg"
MAX_CFG_BYTES = 4 << 20
_ALEXEYAB_REVISION = 5  # it writes version 0.2.5, and pjreddie's 0.2.0


def accepts(request: Request) -> bool:
    return request.has_suffix(".weights", ".backup", ".cfg") or request.cfg is not None


def load(request: Request) -> Imported:
    weights = request.source
    if not isinstance(weights, Path) or request.has_suffix(".cfg"):
        raise ModelError("The source of a Darknet model is its .weights file. Its cfg is --cfg.")
    cfg = request.cfg or weights.with_suffix(".cfg")
    if not cfg.is_file():
        raise ModelError(f"{weights} needs its cfg, and {cfg} does not exist. Name it with --cfg.")
    if cfg.stat().st_size > MAX_CFG_BYTES:
        raise ModelError(f"{cfg} is not a Darknet cfg: it has more than {MAX_CFG_BYTES:,} bytes.")
    sections = parse_cfg(read_text(cfg), str(cfg))
    with torch.device("meta"):
        network = Darknet(sections)
    version = load_weights(network, weights, cfg)

    for kind in {section.text("nms_kind", "default") for section in sections} - {"default"}:
        log.warning("The cfg names nms_kind=%s. boxforge suppresses by plain IoU.", kind)
    spec = _spec(network, sections, version.revision == _ALEXEYAB_REVISION)
    return Imported(network, [output.head for output in network.outputs], spec)


def _spec(network: Darknet, sections: Sequence[Section], saved_by_alexeyab: bool) -> Spec:
    """Resize and threshold as the Darknet that trained the model does."""
    size, multiple, grey = network.size, network.multiple(), (127.5, 127.5, 127.5)
    if saved_by_alexeyab or any(keys.ONLY_IN_ALEXEYAB & set(s.entries) for s in sections):
        log.info("The model comes from AlexeyAB's Darknet, and is resized as it trains.")
        letterbox = sections[0].flag("letter_box")
        recipe = Recipe(
            size, "darknet_letterbox" if letterbox else "stretch", "half_pixel", multiple, fill=grey
        )
        thresholds = Thresholds(0.25, 0.45)
    else:
        log.info("The model comes from pjreddie's Darknet, and is resized as it detects.")
        recipe = Recipe(size, "darknet_letterbox", "aligned_corners", multiple, fill=grey)
        thresholds = Thresholds(0.5, 0.45)
    return Spec("darknet", names_of(None, network.outputs[0].classes), recipe, thresholds)
