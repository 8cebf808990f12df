import shlex
import shutil
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from boxforge.errors import needs_extra

_SOURCE, _SIZE = "facebook/detr-resnet-50", "384x576"
_PHOTOGRAPH = "coffee.png"  # by Rachel Michetti, CC0; it ships in scikit-image


def demo(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="Where its files go.")] = Path("boxforge-demo"),
) -> None:
    """Export DETR, detect in a photograph, draw the boxes and time it. Downloads 170 MB once."""
    with needs_extra("export", "The demo"):
        photograph = files("skimage.data") / _PHOTOGRAPH
    model, picture = folder / "detr.onnx", folder / _PHOTOGRAPH
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(str(photograph), picture)
    for command in (
        ["export", _SOURCE, "--size", _SIZE, "-o", model],
        ["detect", model, picture, "--score", "0.8", "--save", folder / "drawn"],
        ["bench", model, "--images", picture],
    ):
        words = list(map(str, command))
        typer.secho(f"\n$ boxforge {shlex.join(words)}", fg="cyan", bold=True)
        if status := context.find_root().command.main(words, "boxforge", standalone_mode=False):
            raise typer.Exit(status)
    typer.echo(f"\nThe drawing is {folder / 'drawn' / _PHOTOGRAPH}")
