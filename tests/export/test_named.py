"""The papers' networks by name."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from boxforge import Detector
from boxforge.errors import ModelError
from boxforge.export import create_network, export_model, named
from boxforge.export.darknet.cfg import parse_cfg
from boxforge.export.darknet.network import Darknet
from boxforge.export.family import Request
from boxforge.recipe import Size
from boxforge.runtime.check import probe
from tests.cli.run import run
from tests.outside import data_file


@pytest.mark.parametrize(
    ("arch", "convolutions", "millions"), [("yolov1", 24, 272), ("fast-yolo", 9, 45)]
)
def test_the_first_papers_networks_end_in_7x7x30(arch, convolutions, millions):
    with torch.device("meta"):
        network = create_network(arch)
        assert network(torch.empty(2, 3, 448, 448))[0].shape == (2, 30, 7, 7)
    assert sum(isinstance(part, torch.nn.Conv2d) for part in network.modules()) == convolutions
    assert round(sum(tensor.numel() for tensor in network.parameters()) / 1e6) == millions


@pytest.mark.parametrize("arch", ["yolov2", "yolov3", "yolov3-tiny"])
def test_the_later_ones_are_their_authors_cfgs(arch):
    def described(network):
        wiring = [
            (type(step), step.reads, getattr(step, "activation", None)) for step in network.steps
        ]
        return str(network), wiring, [output.head.anchors.tolist() for output in network.outputs]

    with torch.device("meta"):
        theirs = Darknet(parse_cfg(data_file(f"darknet/cfg/{arch}.cfg").read_text(), arch))
        assert described(create_network(arch)) == described(theirs)


def test_a_network_can_be_trained_and_its_state_dict_exported(tmp_path):
    torch.manual_seed(0)
    network, frame = create_network("yolov3-tiny", classes=2), probe(Size(64, 64))
    images = torch.from_numpy(frame).flip(2).permute(2, 0, 1)[None] / 255
    wanted = [torch.full((1, 21, side, side), -8.0) for side in (2, 4)]
    wanted[1][0, 7:14, 2, 1] = torch.tensor([0, 0, 0, 0, 8, -8, 8])  # the 23x27 anchor, class 1
    optimiser = torch.optim.Adam(network.layers[-2].parameters(), lr=0.1)
    with torch.no_grad():
        network.layers[15].conv.bias.fill_(-20)  # the coarse head is not trained here
        for _ in range(60):
            network(images)  # batch norm settles
    network.eval()
    for _ in range(150):
        optimiser.zero_grad()
        (network(images)[1] - wanted[1]).square().mean().backward()
        optimiser.step()

    torch.save(
        {"epoch": 3, "model": torch.nn.DataParallel(network).state_dict()}, tmp_path / "last.pt"
    )
    model = export_model(
        tmp_path / "last.pt", tmp_path / "m.onnx", arch="yolov3-tiny", size=64
    ).path
    found = Detector(model, backend="onnxruntime")(frame)
    assert found.class_ids.tolist() == [1]
    np.testing.assert_allclose(
        found.boxes[0], [24 - 11.5, 40 - 13.5, 24 + 11.5, 40 + 13.5], atol=1.5
    )


@pytest.fixture(scope="module")
def state():
    return create_network("yolov3-tiny", classes=3).state_dict()


def loaded(path):
    return named.load(Request(path, arch="yolov3-tiny"))


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.module."])
def test_wrappers_prefixes_are_seen_through(state, tmp_path, prefix):
    save_file({prefix + name: tensor for name, tensor in state.items()}, tmp_path / "m.safetensors")
    imported = loaded(tmp_path / "m.safetensors")
    assert len(imported.spec.names) == 3
    torch.testing.assert_close(imported.network.state_dict(), state)


def test_of_two_sets_the_averaged_one_is_taken_and_others_are_not_guessed(state, tmp_path):
    doubled = {name: tensor * 2 for name, tensor in state.items()}
    torch.save({"model": state, "ema": doubled}, path := tmp_path / "m.pt")
    torch.testing.assert_close(loaded(path).network.state_dict(), doubled)
    torch.save({"model": state, "ema": None}, path)
    torch.testing.assert_close(loaded(path).network.state_dict(), state)
    torch.save({"student": state, "teacher": doubled}, path)
    with pytest.raises(ModelError, match="several sets"):
        loaded(path)


def test_a_missing_or_misshapen_tensor_is_named(state, tmp_path):
    name = "layers.4.conv.weight"
    for replacement, message in [
        ({}, f"lacks 1 .* {name}"),
        ({name: torch.ones(3)}, rf"{name} is \[3\]"),
    ]:
        torch.save(
            {key: state[key] for key in state if key != name} | replacement, tmp_path / "m.pt"
        )
        with pytest.raises(ModelError, match=message):
            loaded(tmp_path / "m.pt")


def test_bench_needs_no_weights_and_says_that_they_are_untrained():
    printed = run("bench", "--arch", "fast-yolo", "--runs", 3, "--json")
    report = json.loads(printed.out)
    assert "untrained" in printed.err
    assert report["conditions"]["trained"] is False
    assert report["conditions"]["canvases"] == ["448x448"]
    assert 5 <= report["conditions"]["boxes_per_picture"] <= 40
    assert report["paper"]["Fast YOLO"] == {"fps": 155, "met": report["fps"] >= 155}
