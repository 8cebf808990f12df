"""Random weights that load a device as trained ones do."""

import torch
from torch import Tensor, nn

from boxforge.export.darknet.heads import Detection, Output
from boxforge.export.darknet.layers import Layer, Shortcut
from boxforge.export.darknet.network import Darknet
from boxforge.export.decode import Decode
from boxforge.export.family import Imported
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from boxforge.runtime.preprocess import preprocess

CANDIDATES = 100
"""About what a trained YOLO gives for a busy photograph; less where the grid has few boxes."""


@torch.no_grad()
def seed_weights(model: Imported, seed: int = 0) -> None:
    """Keep activations near 1, and let a realistic number of candidates pass the default score."""
    network, spec, generator = model.network, model.spec, torch.Generator().manual_seed(seed)
    assert isinstance(network, Darknet)
    for layer, after in zip(network.steps, [*network.steps[1:], None], strict=True):
        _randomise(layer, generator, residual=isinstance(after, Shortcut))
    images = torch.empty(1, 3, *network.size)
    frame = Size(480, 640)
    preprocess(probe(frame), spec.recipe, spec.recipe.place(frame, network.size), images[0].numpy())

    hooks = [
        module.register_forward_pre_hook(_measure_statistics)
        for module in network.modules()
        if isinstance(module, nn.BatchNorm2d)
    ]
    raws = network.eval()(images)
    for hook in hooks:
        hook.remove()
    for output, raw in zip(network.outputs, raws, strict=True):
        _shape_output(network.steps[output.reads[0] - 1], output, raw)
    _set_load(network, Decode(model), images, spec.thresholds.score)


def _randomise(layer: Layer, generator: torch.Generator, residual: bool) -> None:
    for name, tensor in layer.named_parameters():
        if name.startswith("norm."):
            # Modest branches and mostly open units, or rounding errors would grow layer by layer.
            gain = 0.3 if residual else 1.0
            low, high = (0.7, 1.3) if name.endswith("weight") else (0.5, 1.5)
            tensor.uniform_(low * gain, high * gain, generator=generator)
        elif name.endswith("bias"):
            tensor.normal_(std=0.05, generator=generator)
        else:
            inputs = tensor.shape[1] if tensor.ndim == 3 else tensor[0].numel()
            tensor.normal_(std=(2 / inputs) ** 0.5, generator=generator)
    for name, statistic in layer.named_buffers():
        statistic.fill_(name.endswith("running_var"))


def _measure_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance.clamp(min=0.1))


def _priors(output: Output) -> Tensor:
    """For each value going into `output`: a mean, a deviation, and 1 if it is an objectness."""
    rows: list[tuple[float, float, float]]
    if isinstance(output, Detection):
        classes, confidences, boxes = output.blocks
        box = [(0.5, 0.2, 0.0)] * 2 + [(0.55, 0.1, 0.0)] * 2
        rows = [(0.05, 0.25, 0.0)] * classes + [(0.0, 0.25, 1.0)] * confidences + box * (boxes // 4)
    else:
        rows = [(0, 1, 0), (0, 1, 0), (0, 0.3, 0), (0, 0.3, 0), (-3, 2, 1)]
        rows += [(-2, 2, 0)] * output.classes
        rows *= output.shape.channels // len(rows)
    return torch.tensor(rows).T


def _shape_output(last: Layer, output: Output, raw: Tensor) -> None:
    bias, *_, weight = last.stored()
    mean, deviation, _ = _priors(output)
    if isinstance(output, Detection):  # one value for each unit, so they share one deviation
        centre, spread = bias, raw.std()
    else:
        spread, centre = torch.std_mean(raw, dim=(0, 2, 3))
    gain = deviation / spread
    weight.mul_(gain.view(-1, *[1] * (weight.ndim - 1)))
    bias.copy_((bias - centre) * gain + mean)


def _set_load(network: Darknet, decode: Decode, images: Tensor, score: float) -> None:
    """Shift every objectness alike, by bisection."""
    raws = network(images)
    marks = [_priors(output)[2] for output in network.outputs]
    steps = [out(mark.view(1, -1, 1, 1)) for out, mark in zip(network.outputs, marks, strict=True)]
    # YOLOv1 has no sigmoid, and two negative factors would pass again.
    low, high = (-0.3, 1.0) if isinstance(network.outputs[0], Detection) else (-8.0, 8.0)
    for _ in range(12):
        shift = (low + high) / 2
        shifted = [raw + shift * step for raw, step in zip(raws, steps, strict=True)]
        scores = decode.everything(shifted, torch.ones(1, 2))[1]
        too_many = (scores > score).sum() > min(CANDIDATES, scores.shape[2] // 3)
        low, high = (low, shift) if too_many else (shift, high)
    for output, mark in zip(network.outputs, marks, strict=True):
        network.steps[output.reads[0] - 1].stored()[0].add_(high * mark)
