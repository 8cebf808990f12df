"""Open an exported model as a graph."""

from pathlib import Path
from typing import TYPE_CHECKING

from boxforge.errors import ModelError
from boxforge.spec import Spec

if TYPE_CHECKING:
    import onnx_ir as ir


def read_model(path: Path) -> tuple["ir.Model", Spec]:
    import onnx_ir as ir  # slow to import, and a cached engine does without it

    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:  # protobuf's, onnx's or the system's
        raise unreadable_model(path, error) from error
    return model, Spec.from_metadata(model.metadata_props, path)


def is_engine(path: Path) -> bool:
    """Whether `path` names an engine or an exported model. Anything else is refused."""
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Give an exported .onnx or a built .engine.")
    if path.suffix.lower() not in (".onnx", ".engine"):
        raise ModelError(
            f"{path} is not an .onnx or .engine file. If it is a checkpoint, export it first: "
            f"boxforge export {path}"
        )
    return path.suffix.lower() == ".engine"


def unreadable_model(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} cannot be read as an ONNX model. If it is cut off or damaged, copy or export it "
        f"again.\n{error}"
    )
