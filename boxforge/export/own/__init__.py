"""The user's own module or ONNX file. They state its layout and its preprocessing."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from boxforge.errors import ModelError, OptionError
from boxforge.export.decode import Decode
from boxforge.export.family import Imported, Request
from boxforge.export.names import names_of
from boxforge.export.own.layout import HELP, Layout
from boxforge.export.own.onnx_file import OnnxNetwork
from boxforge.recipe import Recipe
from boxforge.spec import Spec

SOURCES = "your own ONNX file or nn.Module, with --layout and --resize"
OPTIONS = ("layout",)


def accepts(request: Request) -> bool:
    return bool(request.file(".onnx") or (request.layout and isinstance(request.source, nn.Module)))


def load(request: Request) -> Imported:
    network: nn.Module
    given, batches = dict(request.recipe), True
    if path := request.file(".onnx"):
        network = OnnxNetwork(path)
        batches = network.batches
        if network.size:
            Recipe(network.size).canvas(given.setdefault("size", network.size))
    else:
        assert isinstance(request.source, nn.Module)
        network = Network(copy.deepcopy(request.source).cpu().float()).eval()
    if request.layout is None:
        raise OptionError(
            f"boxforge does not guess what outputs mean, so --layout is needed. {HELP}"
        )
    layout = Layout.parse(request.layout)
    for needed, meaning in [
        ("resize", "letterbox or stretch, as it was trained"),
        ("size", "N or HxW"),
    ]:
        if needed not in given:
            raise OptionError(
                f"Your model does not say how to prepare a picture: give --{needed} ({meaning})."
            )

    recipe = Recipe(**given)
    try:
        with torch.no_grad():
            outputs = network(torch.zeros(1, 3, *recipe.size), None)
    except Exception as error:  # it is the user's code
        raise ModelError(
            f"The model fails on a [1, 3, {recipe.size[0]}, {recipe.size[1]}] input: {error}"
        ) from error
    layout = layout.fitted(outputs, len(request.names) if request.names else None, recipe.size)
    if isinstance(network, OnnxNetwork):
        network.declare(outputs)
    spec = Spec("own", names_of(request.names, layout.classes), recipe, batches=batches)
    imported = Imported(network, [layout], spec, layout.arrange)
    _, scores = Decode(imported).everything(outputs, torch.tensor([recipe.size]))
    if scores.min() < -1e-3 or scores.max() > 1 + 1e-3:
        raise OptionError(
            f"With this layout the scores run from {scores.min():.3g} to {scores.max():.3g}. "
            "Check the order of its words; if the scores are logits, add sigmoid or softmax."
        )
    return imported


class Network(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor, valid_size: Tensor) -> list[Tensor]:
        result = self.module(images)
        outputs = [result] if isinstance(result, Tensor) else result
        outputs = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError("it must return a tensor, or a flat tuple, list or dict of tensors")
        return outputs
