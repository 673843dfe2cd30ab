"""Fit a calibration's constants to measured times, by robust least squares on their log ratios."""

from collections.abc import Container
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.errors import KvmathError
from ..serving.estimate import Loop, Timing
from ..specs.calibration import Constants


class _Range(NamedTuple):
    least: float
    most: float
    spread: float  # how far it is expected to lie from where it starts, as a log ratio


# The rest are measured on kernels: `reuse`, `attention_reuse`, `link_efficiency` and `collective_latency`.
_FITTED = {
    "bandwidth_efficiency": _Range(0.2, 1, 0.2),
    "compute_efficiency": _Range(0.1, 1, 0.3),
    "layer_time": _Range(1e-6, 2e-3, 0.6),
    "first_token_time": _Range(1e-4, 0.2, 0.5),
    "prefill_interference": _Range(0.05, 1, 0.3),
    "expert_padding": _Range(1, 256, 0.5),
    "expert_passes": _Range(1, 40, 0.5),
    "exchange_latency": _Range(2e-6, 1e-3, 0.5),
    "overlap": _Range(0.01, 1, 0.3),
    "request_time": _Range(1e-7, 1e-3, 0.6),
    "launch_time": _Range(1e-5, 1e-2, 0.6),
    "waiting_steps": _Range(0.1, 30, 0.5),
    "dequantize_compute": _Range(1, 8, 0.3),
    "cdna3_slowdown": _Range(1, 4, 0.3),
    "pcie_slowdown": _Range(1, 20, 0.4),
    "pcie_latency": _Range(1, 50, 0.5),
    "pipeline_stall": _Range(1, 2, 0.3),
    "expert_imbalance": _Range(0.01, 1, 0.3),
}
# A few runs cannot tell the constants apart, so one factor takes up much of what they have in common. Stacks differ
# more under load than at batch 1, so what grows with the load gets the rest.
STEP_SCALE = _Range(0.5, 50, 0.4)
_ANCHOR = {"step_scale": STEP_SCALE} | {
    name: _FITTED[name]._replace(spread=spread)
    for name, spread in {"request_time": 1.5, "compute_efficiency": 0.6, "layer_time": 0.3}.items()
}
_SCATTER = 0.1  # of one run about the model, as a log ratio


class Measurements:
    """Runs side by side in arrays. `seconds` and `weights` are by a `Timing`'s figures; NaN is not measured."""

    def __init__(self, loops: list[Loop], seconds: dict[str, Any], weights: dict[str, Any]) -> None:
        self.loops, self.seconds, self.weights = _stacked(loops), seconds, weights

    def ratios(self, constants: dict[str, Any]) -> dict[str, Any]:
        """Measured over estimated."""
        timing = Timing(self.loops, cast(Constants, SimpleNamespace(**constants)))
        return {
            name: time / (timing.tpot if name == "tpot" else timing.ttft_loaded) for name, time in self.seconds.items()
        }

    def ttft_ratios(self, constants: dict[str, Any]) -> tuple[Any, Any]:
        """Measured TTFT over each of the two estimates that its range hangs from."""
        timing = Timing(self.loops, cast(Constants, SimpleNamespace(**constants)))
        measured = np.fmax(self.seconds["ttft"], self.seconds["ttft_loaded"])
        return measured / timing.ttft_with_room, measured / timing.ttft_in_a_burst

    def fit(
        self, start: dict[str, Any], *, anchor: bool = False, trust: Any = 1, fixed: Container[str] = ()
    ) -> dict[str, float]:
        """The constants that are fitted, to three digits. `trust` multiplies the weight of each run."""
        try:
            from scipy.optimize import least_squares
        except ImportError:
            raise KvmathError("calibrate needs scipy: install kvmath's `calibrate` extra") from None

        ranges = {name: own for name, own in (_FITTED | (_ANCHOR if anchor else {})).items() if name not in fixed}
        names, (least, most, spread) = list(ranges), np.array(list(ranges.values())).T
        origin = np.log(np.clip([start[name] for name in names], least * 1.001, most))

        def residuals(logs: Any) -> Any:
            parts = [(logs - origin) / spread]
            for name, ratios in self.ratios(start | dict(zip(names, np.exp(logs), strict=True))).items():
                errors = np.log(np.nan_to_num(ratios, nan=1)) / _SCATTER
                parts.append(errors * np.sqrt(2 * trust * self.weights[name] / (1 + np.hypot(1, errors))))  # soft L1
            return np.concatenate(parts)

        logs = least_squares(residuals, origin, bounds=(np.log(least), np.log(most)), ftol=1e-6).x
        return {name: float(f"{value:.3g}") for name, value in zip(names, np.exp(logs), strict=True)}


def _stacked(items: list[Any]) -> Any:
    """Like records as one record of arrays. What one of them lacks is zero, and so costs nothing."""
    present = [item for item in items if item is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        keys = dict.fromkeys(key for item in present for key in item)
        return {key: _stacked([(item or {}).get(key) for item in items]) for key in keys}
    if isinstance(present[0], tuple):
        kind: Any = type(present[0])
        return kind(*(_stacked([getattr(item, name, None) for item in items]) for name in kind._fields))
    return np.array([item or 0 for item in items], float)
