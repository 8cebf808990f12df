"""PASCAL VOC's XML: a file for each picture."""

import logging
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from boxforge.errors import LabelError
from boxforge.measure.labels.dataset import Label, Labelled, Pictures, stated_size

log = logging.getLogger(__name__)


def read_voc(files: list[Path], pictures: Pictures) -> list[Labelled]:
    found = [_read(path, file) for path, file in pictures.owning(files).items()]
    if found and len(found) < len(pictures.paths):
        log.warning(
            "%d pictures have no XML file, and are left out.", len(pictures.paths) - len(found)
        )
    # VOC numbers pixels from 1 and includes both ends. Other tools write plain coordinates.
    if any(min(label.box[:2]) < 1 for each in found for label in each.labels):
        log.info("Some boxes start below 1, so these files count from 0, unlike VOC's own.")
        return found
    return [replace(each, labels=list(map(_from_zero, each.labels))) for each in found]


def _read(picture: Path, file: Path) -> Labelled:
    """A `part` has a box too, but lies inside an object and is not one."""
    try:
        root = ElementTree.parse(file)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise LabelError(f"{file} is not XML: {error}.") from error
    labels = []
    for number, entry in enumerate(root.findall("object"), start=1):
        origin, name = f"{file}, object {number}", entry.findtext("name", "").strip()
        edges = [entry.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
        try:
            box = tuple(map(float, edges))
        except ValueError:
            raise LabelError(f"{origin}: its bndbox must hold four numbers, not {edges}.") from None
        if not name:
            raise LabelError(f"{origin} has no name.")
        difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        labels.append(Label(name, box, origin, difficult))
    return Labelled(
        picture, labels, size=stated_size(root.findtext("size/width"), root.findtext("size/height"))
    )


def _from_zero(label: Label) -> Label:
    left, top, right, bottom = label.box
    return label._replace(box=(left - 1, top - 1, right, bottom))
