"""Choose ranges, and the least work to leave in float, by their measured effect on detections."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from boxforge.calib.drift import Drift
from boxforge.calib.estimate import from_drift
from boxforge.calib.observe import Array
from boxforge.calib.prepare import Material
from boxforge.calib.sample import Sample
from boxforge.errors import BudgetError, ModelError
from boxforge.graph.int8.plan import PATTERN_NAMES, Plan
from boxforge.progress import track
from boxforge.spec import Pattern

log = logging.getLogger(__name__)

LEAST_SHARE = 0.5
"""Of the work that could be INT8. With less, a model gains nothing worth the name."""

_HEADROOM = 0.8  # the search picks what suits its own images, and others do worse
_WORTH_REFINING = 0.04  # of all the drift
_RANKING_WORK = 2e12  # multiplications: half a minute on two cores
_LEAST_UNITS, _REFINED_UNITS, _TOGETHER = 24, 12, 6

Unit = tuple[str, ...]
"""Layers that are ranked together. One layer, unless the model is very large."""


class Search:
    """For one pattern. It starts with every layer in INT8, under the best method for ranges."""

    def __init__(
        self, material: Material, drift: Drift, pattern: Pattern, samples: Sequence[Sample]
    ) -> None:
        self.material, self._drift, self.pattern, self._samples = (
            material,
            drift,
            pattern,
            samples,
        )
        self._name = PATTERN_NAMES[pattern]
        self.barred = material.barred[pattern]
        names = [name for name in material.weights if name not in self.barred]
        if not names:
            raise ModelError(f"The model has no layer that would gain from INT8 on {self._name}.")
        self._least = LEAST_SHARE * material.share(names)
        runs = _RANKING_WORK / sum(material.work.values())
        pictures = int(np.clip(runs / len(names), 4, 12))
        units = min(max(int(runs / pictures), _LEAST_UNITS), len(names))
        self._units: list[Unit] = [tuple(part.tolist()) for part in np.array_split(names, units)]
        # Pictures in which the model finds most tell the most.
        busiest = [samples[index] for index in np.argsort(-drift.evidence(samples), kind="stable")]
        self._few, some = busiest[: 2 * pictures : 2], busiest[: 4 * pictures : 2]

        plans = {
            method: Plan(material.weights, ranges).only(names)
            for method, ranges in material.ranges.items()
        }
        methods = track(list(plans), f"Choosing ranges for {self._name}")
        self.method = min(
            methods, key=lambda method: drift.measure(plans[method], pattern, some).sum()
        )
        self.plan = plans[self.method]
        self._measured: tuple[Plan, Array] | None = None
        self.sensitivities: dict[Unit, float] = {}
        """The drift when a unit alone is INT8. Empty if every layer can be."""

    @property
    def share(self) -> float:
        return self.material.share(list(self.plan.layers))

    def meet(self, budget: float, ap: float, understated: float | None = None) -> None:
        """`understated` is the loss that other pictures showed for the plan as it stands."""
        bound = self._bound(ap)
        aim = budget if understated is None else bound * budget / understated
        if bound > aim:
            if not self.sensitivities:
                self._rank()
                self._refine_ranges()
            self._leave_in_float(aim, ap)
        if self.share < self._least:
            raise BudgetError(
                f"To lose at most {budget:g} points on {self._name}, the model would keep most of "
                "its work in float, and INT8 would gain nothing. Nothing was written. Raise "
                "--max-drop, stay with float, or name the other --target."
            )

    def _rank(self) -> None:
        """Neighbours are tried together, since they share what comes before them."""
        # A rare image can overrun one layer's range, and only that image shows which layer it is.
        worst = [self._samples[index] for index in np.argsort(-self._drifts_of_plan())]
        self._few = list(dict.fromkeys(worst[: len(self._few) // 4] + self._few))[: len(self._few)]
        groups = [self._units[at : at + _TOGETHER] for at in range(0, len(self._units), _TOGETHER)]
        for units in track(groups, f"Ranking layers for {self._name}"):
            plans = [self.plan.only(unit) for unit in units]
            drifts = self._drift.overall(plans, self.pattern, self._few)
            self.sensitivities.update(zip(units, drifts, strict=True))

    def _refine_ranges(self) -> None:
        """Around the most sensitive layers, try each method on its own."""
        material = self.material
        worst = sorted(self._units, key=lambda unit: -self.sensitivities[unit])[:_REFINED_UNITS]
        least = _WORTH_REFINING * sum(self.sensitivities.values())
        worst = [unit for unit in worst if self.sensitivities[unit] > least]
        for unit in track(worst, f"Refining ranges for {self._name}"):
            layers = [layer for layer in material.layers if layer.name in unit]
            ends = [layer.input for layer in layers]
            ends += [layer.output for layer in layers if self.pattern == "cpu"]
            names = set[str]().union(*(material.groups.get(str(value.name), ()) for value in ends))
            # Every layer that reads these tensors has a say.
            readers = {layer.name for layer in material.layers if layer.input.name in names}
            judged = [name for name in self.plan.layers if name in readers or name in unit]
            plans = [self.plan]
            for ranges in material.ranges.values():
                changed = {**self.plan.ranges, **{name: ranges[name] for name in names}}
                if all(changed != plan.ranges for plan in plans):
                    plans.append(replace(self.plan, ranges=changed))
            if len(plans) > 1:
                drifts = self._drift.overall(
                    [plan.only(judged) for plan in plans], self.pattern, self._few
                )
                self.plan = plans[np.argmin(drifts)]
                self.sensitivities[unit] *= min(drifts) / (drifts[0] or 1)

    def _leave_in_float(self, budget: float, ap: float) -> None:
        """The most drift for the least saving goes first. Drifts add up, so few trials do."""
        drifts = self.sensitivities
        remaining = [unit for unit in drifts if unit[0] in self.plan.layers]
        while self.share >= self._least and (bound := self._bound(ap)) > budget:
            # Stop a little short of the prediction, and let the next trial say if more must go.
            allowed = sum(map(drifts.__getitem__, remaining)) * min(budget / bound * 1.03, 0.97)
            while remaining and sum(map(drifts.__getitem__, remaining)) >= allowed:
                costs = self._costs(remaining)
                remaining.remove(max(remaining, key=lambda unit: drifts[unit] / costs[unit]))
            kept = {name for unit in remaining for name in unit}
            self.plan = self.plan.only(name for name in self.plan.layers if name in kept)

    def _costs(self, units: Sequence[Unit]) -> dict[Unit, float]:
        """How much speed it would cost to leave each one of these INT8 units in float."""
        if self.pattern == "cpu":  # where a convolution rounds its own output, at no cost
            return {unit: self.material.share(unit) for unit in units}
        saved, int8 = self.material.savings.of, {name for unit in units for name in unit}
        return {unit: max(saved(int8) - saved(int8 - set(unit)), 1) for unit in units}

    def _drifts_of_plan(self) -> Array:
        if self._measured is None or self._measured[0] is not self.plan:
            self._measured = self.plan, self._drift.measure(self.plan, self.pattern, self._samples)
        return self._measured[1]

    def _bound(self, ap: float) -> float:
        loss = from_drift(self._drifts_of_plan(), self._drift.evidence(self._samples), ap)
        log.info(
            "With %.0f%% of the work in INT8, %s would lose %s", self.share * 100, self._name, loss
        )
        return loss.high / _HEADROOM
