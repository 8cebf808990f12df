"""pjreddie's Darknet, as Debian packages it. It runs in a child, since it exits on any fault."""

import ctypes
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_int, c_void_p
from pathlib import Path

import numpy as np

from tests.oracles import Found, corners
from tests.outside import missing

LIBRARY = Path("/usr/lib/darknet/libdarknet.so")
Floats = POINTER(c_float)


class Image(Structure):
    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", Floats))


class Detection(Structure):
    _fields_ = (
        ("box", c_float * 4),
        ("classes", c_int),
        ("prob", Floats),
        ("mask", Floats),
        ("objectness", c_float),
        ("sort_class", c_int),
    )


def in_child(function, *arguments):
    if not LIBRARY.exists():
        missing("Debian's darknet package is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepared(frame, size, letterbox):
    """Darknet's own input for a BGR frame: [3, height, width]."""
    library = _load()
    planes = np.ascontiguousarray(frame[..., ::-1].transpose(2, 0, 1), np.float32) / 255
    image = Image(frame.shape[1], frame.shape[0], 3, planes.ctypes.data_as(Floats))
    resize = library.letterbox_image if letterbox else library.resize_image
    return np.ctypeslib.as_array(resize(image, size[1], size[0]).data, (3, *size))


def detect(cfg, weights, frame, size, classes, score, iou):
    library, text = _load(), Path(cfg).read_text()
    os.chdir(Path(cfg).parents[1])  # where a cfg's `data/...` paths start
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it lists every layer there
    first_version = "[detection]" in text
    image = prepared(frame, size, letterbox=not first_version)
    network, output = _predict(library, text, weights, image)
    if "tree=" in text:
        _redo_tree_softmax(library, text, weights, image, output, classes)

    count, (height, width) = c_int(), frame.shape[:2]
    found = library.get_network_boxes(network, width, height, score, 0.5, None, 0, byref(count))
    library.do_nms_sort(found, count.value, classes, iou)
    boxes = np.array([list(found[i].box) for i in range(count.value)]).reshape(-1, 4)
    scores = np.array([found[i].prob[:classes] for i in range(count.value)]).reshape(-1, classes)
    rows, class_ids = scores.nonzero()
    return Found(corners(boxes[rows]), scores[rows, class_ids], class_ids)


def _predict(library, text, weights, image):
    """A copy of the cfg sets the size, and a batch of 1 in place of training's."""
    net, bracket, rest = text.partition("[net]")[2].partition("[")
    kept = [
        line
        for line in net.splitlines()
        if not line.startswith(("batch", "subdiv", "width", "height"))
    ]
    ours = ["[net]", "batch=1", f"height={image.shape[1]}", f"width={image.shape[2]}"]
    cfg = Path(weights).with_suffix(".oracle.cfg")
    cfg.write_text("\n".join([*ours, *kept, bracket + rest]))
    network = library.load_network(bytes(cfg), bytes(weights), 0)
    return network, library.network_predict(network, image.ctypes.data_as(Floats))


def _redo_tree_softmax(library, text, weights, image, output, classes):
    """Darknet's CPU code for this step divides by a temperature of 0, and only its GPU code works.

    So the layer's output is rebuilt from its input, with Darknet's own sigmoid and softmax.
    """
    shape = (3, 5 + classes, image.shape[1] // 32 * (image.shape[2] // 32))
    _, raw = _predict(library, text.partition("[region]")[0], weights, image)
    raw, output = np.ctypeslib.as_array(raw, shape), np.ctypeslib.as_array(output, shape)
    output[:] = raw
    parents = [line.split()[1] for line in Path("data/9k.tree").read_text().splitlines()]
    cells = shape[2]
    for source, target in zip(raw, output, strict=True):
        for channel in (0, 1, 4):
            library.activate_array(target[channel].ctypes.data_as(Floats), cells, 0)
        start = 5
        for _, run in itertools.groupby(parents):
            siblings = len(list(run))
            given, result = (array[start].ctypes.data_as(Floats) for array in (source, target))
            library.softmax_cpu(given, siblings, 1, 0, cells, 1, cells, 1.0, result)
            start += siblings


def _load():
    library, found = ctypes.CDLL(str(LIBRARY)), POINTER(Detection)
    for name, result, arguments in [
        ("load_network", c_void_p, [c_char_p, c_char_p, c_int]),
        ("network_predict", Floats, [c_void_p, Floats]),
        ("letterbox_image", Image, [Image, c_int, c_int]),
        ("resize_image", Image, [Image, c_int, c_int]),
        (
            "get_network_boxes",
            found,
            [c_void_p, c_int, c_int, c_float, c_float, c_void_p, c_int, c_void_p],
        ),
        ("do_nms_sort", None, [found, c_int, c_int, c_float]),
        ("activate_array", None, [Floats, c_int, c_int]),
        ("softmax_cpu", None, [Floats, *[c_int] * 6, c_float, Floats]),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
