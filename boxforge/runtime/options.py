"""What is fixed when a model is opened or built."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from boxforge.errors import OptionError
from boxforge.recipe import Size, SizeLike, require_choice, require_count
from boxforge.spec import MAX_DETECTIONS, Precision, Spec

if TYPE_CHECKING:
    import onnx_ir as ir

BackendName = Literal["auto", "tensorrt", "torch", "openvino", "onnxruntime", "simulation"]
DeviceName = int | Literal["cpu"]
MAX_BATCH = 256


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the model, or to the engine that already made it."""

    precision: Precision | None = None
    size: Size | None = None
    batch: int | None = None
    max_detections: int | None = None
    threads: int | None = None

    @classmethod
    def parse(
        cls,
        precision: Precision | None,
        size: SizeLike | None,
        batch: int | None,
        max_detections: int | None,
        threads: int | None = None,
    ) -> "Options":
        if precision is not None:
            require_choice("precision", precision, Precision)
        if batch is not None:
            require_count("batch", batch, MAX_BATCH)
        if max_detections is not None:
            require_count("max_detections", max_detections, MAX_DETECTIONS)
        if threads is not None:
            require_count("threads", threads, 1024)
        return cls(
            precision, None if size is None else Size.parse(size), batch, max_detections, threads
        )


@dataclass(frozen=True)
class Compiled:
    """What was fixed when a model was lowered. Its room for detections is in the spec."""

    spec: Spec
    canvas: Size
    precision: Precision
    batch: int
    raw: bool = False

    @classmethod
    def choose(cls, spec: Spec, options: Options, raw: bool = False) -> "Compiled":
        if options.precision == "bf16":
            raise OptionError("Precision bf16 is for the openvino backend. On a GPU, use fp16.")
        slots = options.max_detections or spec.thresholds.max_detections
        spec = replace(spec, thresholds=replace(spec.thresholds, max_detections=slots))
        canvas = spec.recipe.canvas(options.size)
        return cls(
            spec, canvas, options.precision or "fp16", spec.require_batch(options.batch or 1), raw
        )

    def lower(
        self,
        model: "ir.Model",
        batch: int | None,
        half_input: bool = True,
        fused_norms: bool = True,
        logit_nms: bool = True,
    ) -> "ir.Model":
        """The graph for one batch size, or for any.

        Without `half_input` it takes FP32 planes, as the CPU prepares them. Without `logit_nms` it
        computes every score, for an NMS that is not our kernel.
        """
        from boxforge.graph.lower import Target, lower

        half_input = half_input and self.half_input
        return lower(
            model,
            Target(
                self.canvas,
                self.precision,
                batch,
                self.slots,
                self.raw,
                half_input,
                self.spec.proposals_per_run,
                fused_norms,
                packed_input=half_input,
                logit_nms=logit_nms,
            ),
        )

    @property
    def half_input(self) -> bool:
        """Whether the images are FP16 [batch, height, width, 4], and not FP32 planes."""
        return self.precision != "fp32" and not self.raw

    @property
    def slots(self) -> int:
        """A chunk of proposals must be able to give every one of its candidates."""
        chunk = self.spec.regions.chunk if self.spec.regions else None
        return max(self.spec.thresholds.max_detections, (chunk or 0) * len(self.spec.names))
