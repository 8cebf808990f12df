"""DETR against transformers' own preprocessing, network and post-processing."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers

from boxforge import Detector
from boxforge.errors import ModelError
from boxforge.export import detr as importer
from boxforge.export.family import Request
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from boxforge.runtime.preprocess import preprocess
from tests.models import trained_detr


@pytest.fixture(scope="module")
def processor():
    return transformers.DetrImageProcessorPil.from_pretrained(trained_detr())


@pytest.mark.parametrize("size", [(720, 1280), (333, 500), (500, 333)])
def test_the_input_is_the_one_that_transformers_makes(detr, processor, size):
    frame, recipe = probe(Size(*size)), Detector(detr, backend="onnxruntime").spec.recipe
    (expected,) = processor(frame[..., ::-1].copy(), return_tensors="np").pixel_values
    placement = recipe.place(Size(*size))
    preprocess(frame, recipe, placement, ours := np.empty((3, *placement.canvas), np.float32))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_padded_picture_gives_what_transformers_gives_with_its_mask(detr, processor):
    photograph = skimage.data.coffee()  # 400x600, on a canvas that it does not fill
    inputs = processor(
        photograph, do_resize=False, pad_size={"height": 400, "width": 704}, return_tensors="pt"
    )
    with torch.no_grad():
        outputs = transformers.DetrForObjectDetection.from_pretrained(trained_detr())(**inputs)
    (expected,) = processor.post_process_object_detection(outputs, 0.5, [(400, 600)])
    order = expected["scores"].argsort(descending=True)

    found = Detector(detr, backend="onnxruntime", size="400x704")(photograph, channels="rgb")
    assert len(found) >= 3
    assert found.class_ids.tolist() == expected["labels"][order].tolist()
    np.testing.assert_allclose(found.scores, expected["scores"][order], atol=1e-4)
    np.testing.assert_allclose(
        found.boxes, expected["boxes"][order].numpy().clip(0, [600, 400] * 2), atol=0.05
    )


def small_config(**settings):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
    return transformers.DetrConfig(backbone_config=backbone, **{**sizes, **settings})


def test_a_folder_gives_its_own_names_and_preprocessing(tmp_path):
    model = transformers.DetrForObjectDetection(small_config(id2label={0: "rust", 1: "dent"}))
    model.save_pretrained(tmp_path)
    size = {"shortest_edge": 96, "longest_edge": 160}
    transformers.DetrImageProcessor(size=size, image_mean=[0.5] * 3).save_pretrained(tmp_path)
    spec = importer.load(Request(tmp_path)).spec
    assert (spec.names, spec.recipe.size) == (("rust", "dent"), (96, 160))
    assert spec.recipe.mean == pytest.approx([127.5] * 3)

    small_config(decoder_layers=2, num_labels=2).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"lacks \d+ of DETR's tensors"):
        importer.load(Request(tmp_path))
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="is a vit model"):
        importer.load(Request(tmp_path))


def test_a_live_model_is_left_as_it_was():
    model = transformers.DetrForObjectDetection(small_config()).train().half()
    importer.load(Request(model)).network.eval()
    assert (model.training, model.dtype) == (True, torch.float16)
