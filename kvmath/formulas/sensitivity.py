"""Which of a GPU's figures a result hangs on."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from .._core.arguments import naming
from .._core.errors import KvmathError, shown
from .._core.units import Quantity
from ..specs.deployment import Deployment, Disaggregated, checked

_FIGURES = ("bandwidth", "peak_flops", "memory", "link_bandwidth", "network_bandwidth", "host_bandwidth", "l2", "power")
_DOWN, _UP = 0.9, 1.1

Servers = TypeVar("Servers", Deployment, Disaggregated)


def sensitivity(function: Callable[[Servers], Any], deployment: Servers) -> dict[str, float]:
    """The elasticity of `function(deployment)` in each of the GPU's figures, the largest first.

        elasticity = ln(result at 1.1 x figure / result at 0.9 x figure) / ln(1.1 / 0.9)

    At -1, twice the figure halves the result, for as long as the same limit binds. An infinite one means that the
    result is zero at one end, as when the model no longer fits. The peaks of all dtypes move together.

    >>> from kvmath import Deployment, decode
    >>> found = sensitivity(lambda d: decode(d, context="1K").floor, Deployment("llama-3.1-8b", "h100"))
    >>> found["bandwidth"], found["peak_flops"]
    (-1.0, 0.0)
    """
    if not callable(function):
        raise KvmathError("function: needs a function of a deployment, such as lambda d: decode(d, context=1).floor")
    sides = [deployment.prefill, deployment.decode] if isinstance(deployment, Disaggregated) else [checked(deployment)]

    def result(figure: str, factor: float) -> float:
        moved = [_scaled(side, figure, factor) for side in sides]
        servers: Any = Disaggregated(*moved) if len(moved) > 1 else moved[0]
        with naming(f"with {factor:g} times the {figure}"):
            return _number(function(servers))

    _number(function(deployment))  # an error here is no figure's doing
    figures = [name for name in _FIGURES if any(getattr(side.hardware, name) is not None for side in sides)]
    found = {name: _elasticity(result(name, _DOWN), result(name, _UP)) for name in figures}
    return dict(sorted(found.items(), key=lambda item: -abs(item[1])))


def _scaled(deployment: Deployment, figure: str, factor: float) -> Deployment:
    if (value := getattr(deployment.hardware, figure)) is None:
        return deployment
    moved = {key: peak * factor for key, peak in value.items()} if isinstance(value, dict) else value * factor
    return deployment.replace(hardware=deployment.hardware.replace(**{figure: moved}))


def _number(result: Any) -> float:
    number = result.to_root_units().magnitude if isinstance(result, Quantity) else result
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise KvmathError(f"function: must give one finite number from 0 up, such as a floor, not {shown(result)}")
    return float(number)


def _elasticity(low: float, high: float) -> float:
    if low == high:
        return 0.0
    if not low or not high:
        return math.copysign(math.inf, high - low)
    return round(math.log(high / low) / math.log(_UP / _DOWN), 3) or 0.0
