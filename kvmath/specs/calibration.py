"""The few constants that turn a floor into an estimate."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from .._core.arguments import real
from .._core.dimensions import Count, FlopsPerByte, Seconds
from .._core.tables import Table
from .._core.units import Quantity
from . import catalogue
from .hardware import Figures
from .hardware_views import SpecView
from .loading import Source, load
from .spec import Duration, Lines, Traceable, in_unit, read_flag, real_between, whole_from
from .storage import save

_Efficiency = Annotated[float, real_between(0.02, 1), Traceable("figure")]
_Share = Annotated[float, real_between(0, 1), Traceable("figure")]
_Amount = Annotated[float, real_between(0, 1e4), Traceable("figure")]
_Reuse = Annotated[Quantity, in_unit("FLOP/B"), Traceable("figure", "FLOP/B")]
_Low = Annotated[float, real_between(0.01, 1)]
_High = Annotated[float, real_between(1, 100)]
_Factor = Annotated[float, real_between(0.1, 1e3), Traceable("figure")]
_Tally = Annotated[int, whole_from(0)]

# Schema 1 had two forms. In the one without a scheduler, only these meant what they mean now.
_LASTING = ("bandwidth_efficiency", "layer_time", "collective_latency", "first_token_time")
_REFIT = "This was fitted to another form of the estimate, so run calibrate again. Its figures that no longer apply:"


class Calibration(Figures):
    """Constants fitted to measured servers. None belongs to a particular model."""

    bandwidth_efficiency: _Efficiency  # the share of HBM's peak that kernels reach
    compute_efficiency: _Efficiency  # the share of the dense peak that they reach, before `reuse`
    link_efficiency: _Efficiency  # the share of a link's peak that large collectives reach
    layer_time: Duration  # small kernels of a plain layer; others pay by their number of matrices
    collective_latency: Duration
    first_token_time: Duration  # taking the request, and the reply
    prefill_interference: _Share  # of the others' prefills, the share that falls in a request's decoding
    reuse: _Reuse  # the ridge point at which a GPU's matrix products reach half its peak
    attention_reuse: _Reuse  # the same for attention, indexers and recurrent layers
    expert_padding: _Amount  # the rows that part-filled tiles add to each expert
    expert_passes: _Amount  # over the routed activations, to sort and combine them
    exchange_latency: Duration  # of an expert exchange, or an all-reduce across nodes
    overlap: _Share  # of an expert exchange across nodes, the share that hides behind kernels
    request_time: Duration  # sampling and bookkeeping, for each decoding request in a step
    launch_time: Duration  # the least that a plain layer with experts takes in prefill
    waiting_steps: _Amount  # that a busy server adds to TTFT
    # A file that lacks any of the next ones gets a value that changes nothing.
    tokenising: Duration = Field(default="0 s", validate_default=True)  # each token of a prompt, cached or not
    dequantize_compute: _Factor = 1  # of an op's arithmetic, where narrow weights are widened to 16 bits
    cdna3_slowdown: _Factor = 1  # of every kernel on MI300X and MI325X
    pcie_slowdown: _Factor = 1  # of an all-reduce's bytes, among more than two GPUs that share a PCIe root
    pcie_latency: _Factor = 1  # and of its `collective_latency`
    pipeline_stall: _Factor = 1  # of what a prompt adds to the steps of others under PP
    expert_imbalance: _Share = 0  # under EP, how much of the busiest GPU's extra experts the others wait for
    step_scale: _Factor = 1  # of every step: the anchor that a few of your own runs give
    widening: _High = 1  # the power to which the ends of TPOT's range are raised, outside what the runs covered
    low: _Low  # measured over estimated TPOT, at the 5th percentile
    high: _High  # and at the 95th
    ttft_low: _Low  # the same for TTFT, over its estimate if no request waits for room
    ttft_high: _High  # and over its estimate if every client sends at once
    runs: _Tally = 0
    longest_context: _Tally = 0
    covers: Lines = ()  # the GPUs and features that the runs had
    compared: Lines = ()  # each of a few runs, with its estimate and its floor

    _provenance: ClassVar[frozenset[str]] = Figures._provenance | {"covers", "compared"}
    _schema_version: ClassVar[int] = 2
    _retired: ClassVar[tuple[str, ...]] = ("scheduler", "merged_dispatch", "expert_efficiency")

    if TYPE_CHECKING:  # figures are given as text or quantities

        def __init__(self, /, **fields: Any) -> None: ...

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write YAML that every `calibration=` argument reads. Only a calibration is replaced, unless `force`."""
        save(self, path, force=force)

    def _tables(self) -> list[Table]:
        return [*super()._tables(), *([Table("Against the runs:", notes=self.compared)] if self.compared else [])]

    @classmethod
    def _migrated(cls, fields: dict[str, Any], base: Calibration | None) -> dict[str, Any]:
        """Schema 1's form with a scheduler is today's. Others keep their lasting constants, and the rest in a note."""
        inherited = [note for note in base.notes if note.startswith(_REFIT)] if base else []
        switched_on = bool(base) and not inherited
        switches = (read_flag(fields.get(name, switched_on)) for name in ("scheduler", "merged_dispatch"))
        same_form = all(switches) and real("expert_efficiency", fields.get("expert_efficiency", 1)) == 1
        constants = [name for name, field in cls.model_fields.items() if field.is_required()]
        aside = [*cls._retired, *(() if same_form else (name for name in constants if name not in _LASTING))]
        kept = {name: value for name, value in fields.items() if name not in aside and value is not None}
        lacking = [] if base else [name for name in constants if name not in kept and name not in _LASTING]
        if isinstance(assumed := kept.get("assumed"), dict):
            kept["assumed"] = {name: reason for name, reason in assumed.items() if name not in aside}
        if same_form and not lacking:
            return kept
        figures = ", ".join(f"{name} {fields[name]}" for name in aside if name in fields) or "none"
        notes = [notes] if isinstance(notes := kept.get("notes", ()), str) else [*notes]
        notes += [*inherited, f"{_REFIT} {figures}."]
        return kept | {name: getattr(_newest(), name) for name in lacking} | {"notes": notes}


class Constants(SpecView[Calibration]):
    """A calibration in plain numbers."""

    bandwidth_efficiency: Count
    compute_efficiency: Count
    link_efficiency: Count
    layer_time: Seconds
    collective_latency: Seconds
    first_token_time: Seconds
    prefill_interference: Count
    reuse: FlopsPerByte
    attention_reuse: FlopsPerByte
    expert_padding: Count
    expert_passes: Count
    exchange_latency: Seconds
    overlap: Count
    request_time: Seconds
    launch_time: Seconds
    waiting_steps: Count
    tokenising: Seconds
    dequantize_compute: Count
    cdna3_slowdown: Count
    pcie_slowdown: Count
    pcie_latency: Count
    pipeline_stall: Count
    expert_imbalance: Count
    step_scale: Count
    ttft_low: float
    ttft_high: float


def load_calibration(source: Calibration | Source | None = None) -> Calibration:
    """Constants from a YAML file or a catalogue name. None means the newest shipped, so name one in CI.

    >>> 0.5 < load_calibration("2026-12-25").bandwidth_efficiency < 1
    True
    """
    return _newest() if source is None else load(Calibration, "calibration", source)


@functools.cache
def _newest() -> Calibration:
    return load_calibration(max(catalogue.entries("calibration")))
