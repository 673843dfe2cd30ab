"""What a token costs, in money and in energy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._core.arguments import magnitude, real
from .._core.calls import Call
from .._core.derivation import Derivation, Detail
from .._core.dimensions import Constant, Count, JoulesPerToken, TokensPerSecond, Watts
from .._core.errors import KvmathError, shown
from .._core.records import Floats, Record, call_of
from .._core.terms import formula
from .._core.units import Quantity, measured
from ..specs.deployment import Deployment, Disaggregated
from ..specs.hardware import Hardware
from ..specs.loading import load_hardware
from ..specs.spec import required

_HOUR, _MILLION = Constant(3600, "s"), Constant(10**6, "token")


@formula
def _cost_per_million(cost_per_hour: Count, throughput: TokensPerSecond) -> Count:
    return cost_per_hour / _HOUR * _MILLION / throughput


@formula
def _token_energy(power: Watts, throughput: TokensPerSecond) -> JoulesPerToken:
    return power / throughput


class Cost(float):
    """An amount in the currency of the price."""

    _call: Call

    def explain(self, detail: Detail = "normal") -> Derivation:
        return self._call.as_quantity("dimensionless").explain(detail)


def price_of(name: str, given: object) -> float:
    """Of an hour: `2.5`, or `"$2.5/h"`."""
    return real(name, re.sub(r"^\$|/ *h(r|our)?$", "", given.strip()) if isinstance(given, str) else given, most=1e9)


def token_cost(result: object, *, price: float | str | Mapping[Any, float | str]) -> Floats:
    """The cost of a million tokens of a result's `throughput`, where each GPU has this `price` an hour.

        cost = gpus x price / 3600 s x 1,000,000 / throughput

    `result` is a step, an estimate, a forecast, a replay or an option. A step's is a floor, and a prefill's is for
    prompt tokens. Prefill and decode on unlike GPUs need a price for each: `{"h100": 2.5, "h20": 0.8}`.

    >>> from kvmath import Deployment, decode
    >>> round(token_cost(decode(Deployment("llama-3.1-8b", "h100"), context="8K", batch=32), price=2.5), 2)
    0.32
    """
    sides, rate = _served(result)
    prices: dict[Hardware, object] = {sides[0].hardware: price}
    if isinstance(price, Mapping):
        prices = {load_hardware(gpu): each for gpu, each in price.items()}
    if any(side.hardware not in prices for side in sides):
        example = {side.hardware.name: 2.5 for side in sides}
        raise KvmathError(f"price: needs one for each kind of GPU, such as {example}, not {shown(price)}")
    hourly = sum(side.gpus * price_of("price", prices[side.hardware]) for side in sides)
    call = Call(_cost_per_million, {}, {"cost_per_hour": hourly, "throughput": rate})
    if call.shape:
        costs: Floats = call.read(())
        return costs
    cost = Cost(call.result)
    cost._call = call
    return cost


def token_energy(result: object) -> Quantity:
    """The GPUs' rated power over a result's `throughput`. GPUs seldom draw all of it; hosts and cooling are left out.

    >>> from kvmath import Deployment, decode
    >>> token_energy(decode(Deployment("llama-3.1-8b", "h100"), context="8K", batch=32))
    322 mJ/token
    """
    sides, rate = _served(result)
    return Call(_token_energy, {}, {"power": rated_power(*sides).magnitude, "throughput": rate}).as_quantity("J/token")


def rated_power(*deployments: Deployment) -> Quantity:
    """Of all their GPUs."""
    return measured(sum(d.gpus * required(d.hardware, "power") for d in deployments), "W")


def _served(result: Any) -> tuple[list[Deployment], TokensPerSecond]:
    """The GPUs behind a result, and its throughput. An option has `servers`, and so has a forecast's `question`."""
    if not isinstance(getattr(result, "throughput", None), Quantity):
        raise KvmathError(
            f"needs a result with a throughput, such as a step or a plan's option, not {type(result).__name__}"
        )
    specs = call_of(result).specs if isinstance(result, Record) else {}
    if "view" in specs:
        sides = [view.deployment for view in (specs.get("prefill"), specs["view"]) if view]
    else:
        servers = specs.get("question", result).servers
        sides = [servers.prefill, servers.decode] if isinstance(servers, Disaggregated) else [servers]
    return sides, magnitude("throughput", result.throughput, "token/s")
