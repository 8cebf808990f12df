"""An engine on disk: a plain TensorRT plan, and a JSON file beside it that describes it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from boxforge.errors import ModelError
from boxforge.files import replacing_together
from boxforge.kernels import PLUGIN_VERSION, cuda, tensorrt
from boxforge.recipe import require_choice
from boxforge.runtime.options import Compiled
from boxforge.spec import Precision, Spec

_REBUILD = "Build it again on this machine: boxforge build MODEL.onnx -o"


@dataclass(frozen=True)
class Platform:
    """What an engine is tied to."""

    tensorrt: str
    gpu: str | None
    """None if it was built for a GPU that was not present."""
    sm: int | None
    """None for every architecture that TensorRT-RTX builds for by default."""
    plugins: str = PLUGIN_VERSION
    multiprocessors: int | None = None
    """On a GPU with fewer than it was built for, an engine can deadlock."""

    def __str__(self) -> str:
        architecture = f"sm_{self.sm}" if self.sm else "any GPU that it supports"
        return f"{self.tensorrt}, " + (f"{self.gpu} ({architecture})" if self.gpu else architecture)


@dataclass(frozen=True)
class EngineFile:
    plan: bytes
    compiled: Compiled
    platform: Platform

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        plan, beside = path.read_bytes(), description_path(path)
        if b"boxforge" in plan[:16]:  # the producer's name comes first in our ONNX files
            raise ModelError(f"{path} is an ONNX model, not an engine. Rename it to end in .onnx.")
        if not beside.is_file():
            raise ModelError(
                f"{path} needs {beside.name} beside it, which holds its classes and preprocessing. "
                "`boxforge build` writes the two together: copy both."
            )
        try:
            fields = json.loads(beside.read_bytes())
            spec = Spec.from_dict(fields["spec"], beside)
            require_choice("precision", fields["precision"], Precision)
            canvas, batch = spec.recipe.canvas(fields["canvas"]), int(fields["batch"])
            compiled = Compiled(spec, canvas, fields["precision"], batch, fields["raw"])
            platform, size, digest = (
                Platform(**fields["platform"]),
                fields["bytes"],
                fields["sha256"],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{beside} is damaged ({error!r}). {_REBUILD} {path}") from error
        if len(plan) != size or hashlib.sha256(plan).hexdigest() != digest:
            fault = (
                f"has {len(plan):,} of its {size:,} bytes" if len(plan) < size else "has changed"
            )
            raise ModelError(
                f"{path} {fault}: it is cut off, or is not the engine that {beside.name} "
                f"describes. {_REBUILD} {path}"
            )
        return cls(plan, compiled, platform)

    def description(self) -> dict[str, object]:
        return {
            **vars(self.compiled),
            "spec": self.compiled.spec.to_dict(),
            "platform": vars(self.platform),
            "bytes": len(self.plan),
            "sha256": hashlib.sha256(self.plan).hexdigest(),
        }

    def write(self, path: Path) -> None:
        text = json.dumps(self.description(), indent=1, ensure_ascii=False)
        with replacing_together(path, description_path(path)) as (plan, description):
            plan.write_bytes(self.plan)
            description.write_text(text, "utf-8")

    def require_runs_on(self, gpu: cuda.Device, path: Path) -> None:
        """TensorRT itself would give a null pointer and a code."""
        built = self.platform
        if built.tensorrt != tensorrt.version():
            fault = f"by {built.tensorrt}, and this machine has {tensorrt.version()}"
        elif built.sm not in (None, gpu.sm) or built.gpu not in (None, gpu.name):
            fault = f"for {built.gpu or 'a GPU'} (sm_{built.sm}), not for {gpu.name} (sm_{gpu.sm})"
        elif (built.multiprocessors or 0) > gpu.multiprocessors:
            fault = (
                f"for {built.multiprocessors} multiprocessors, and this GPU has "
                f"{gpu.multiprocessors}. On a Jetson, that number depends on the power mode"
            )
        elif built.plugins != PLUGIN_VERSION and not self.compiled.raw:
            fault = (
                f"with version {built.plugins} of the plugins, which are now at {PLUGIN_VERSION}"
            )
        else:
            return
        raise ModelError(f"{path} was built {fault}. {_REBUILD} {path}")


def description_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")
