"""DETR from Hugging Face transformers: a hub name, a folder or a live model."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boxforge.errors import ModelError, needs_extra
from boxforge.export.family import Cells, Head, Imported, Request, corners
from boxforge.export.names import names_of
from boxforge.recipe import Recipe, Resize, Size
from boxforge.spec import Spec, Thresholds

SOURCES = "a Hugging Face DETR, by hub name (facebook/detr-resnet-50) or folder"
OPTIONS = ()

# A mistyped path to a file must not be sent to the hub as a name.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".weights", ".cfg", ".onnx", ".engine", ".safetensors", ".ckpt")


def accepts(request: Request) -> bool:
    source = request.source
    if not isinstance(source, Path):
        return any(base.__name__ == "DetrForObjectDetection" for base in type(source).__mro__)
    if source.exists():
        return (source / "config.json").is_file()
    return bool(_HUB_NAME.fullmatch(source.as_posix())) and not request.file(*_FILE_SUFFIXES)


def load(request: Request) -> Imported:
    with needs_extra("export", "Exporting DETR"):
        import transformers

    model: Any
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # what matters in its load report is checked below
    try:
        if isinstance(request.source, Path):
            model, processor = _from_pretrained(request.source.as_posix())
        else:
            model, processor = copy.deepcopy(request.source), transformers.DetrImageProcessor()
        model.set_attn_implementation("eager")
    finally:
        transformers.logging.set_verbosity(verbosity)
    names = names_of(model.config.id2label, model.config.num_labels)
    # Its queries are trained not to repeat one another, so it takes no NMS.
    thresholds = Thresholds(score=0.5, iou=1.0, best_class_only=True)
    spec = Spec("detr", names, _recipe(processor), thresholds, replace(thresholds, score=0.0))
    return Imported(Network(model.cpu().float()), [QueryHead()], spec)


class Network(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, valid_size: Tensor) -> list[Tensor]:
        rows = torch.arange(images.shape[2], dtype=torch.int32) < valid_size[:, :1]
        columns = torch.arange(images.shape[3], dtype=torch.int32) < valid_size[:, 1:]
        found = self.model(pixel_values=images, pixel_mask=rows[:, :, None] & columns[:, None, :])
        return [torch.cat([found.pred_boxes, found.logits], dim=2).transpose(1, 2)]


class QueryHead(Head):
    """Each query holds a box in fractions of the picture, the classes, then "no object"."""

    def scores(self, cells: Cells) -> Tensor:
        return cells.values[:, 4:].softmax(dim=1)[:, :-1]

    def boxes(self, cells: Cells) -> Tensor:
        x, y, width, height = cells.values[:, :4].unbind(1)
        down, across = cells.valid_size[:, :1], cells.valid_size[:, 1:]
        return corners(x * across, y * down, width * across, height * down)


def _from_pretrained(name: str) -> tuple[Any, Any]:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "detr":
            raise ModelError(f"{name} is a {config.model_type} model, and boxforge takes detr.")
        model, report = transformers.DetrForObjectDetection.from_pretrained(
            name, output_loading_info=True
        )
        processor = transformers.DetrImageProcessor.from_pretrained(name)
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"{name} could not be loaded as a folder or a hub name: {error}"
        ) from error
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise ModelError(f"{name} lacks {len(missing)} of DETR's tensors, first {missing[0]}.")
    return model, processor


def _recipe(processor: Any) -> Recipe:
    resize: Resize
    size = processor.size
    if size.get("shortest_edge") and size.get("longest_edge"):
        resize, bounds = "shortest_edge", Size(size["shortest_edge"], size["longest_edge"])
    elif size.get("max_height"):
        resize, bounds = "shortest_edge", Size(size["max_height"], size["max_width"])
    elif size.get("height"):
        resize, bounds = "stretch", Size(size["height"], size["width"])
    else:
        raise ModelError(f"The image processor's size, {size}, sets no limit on both sides.")
    if processor.resample != 2:
        raise ModelError("The image processor must resample bilinearly, as DETR's own does.")
    unit = 1 / processor.rescale_factor if processor.do_rescale else 1.0
    mean: Any = (0.0,) * 3
    std: Any = (unit,) * 3
    if processor.do_normalize:
        mean = tuple(value * unit for value in processor.image_mean)
        std = tuple(value * unit for value in processor.image_std)
    return Recipe(bounds, resize, "antialiased", multiple=1, mean=mean, std=std, fill=mean)
