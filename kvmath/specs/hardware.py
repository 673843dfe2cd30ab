"""A GPU or other accelerator, by its datasheet."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from .._core.errors import KvmathError, shown
from .._core.tables import Table, Tabular
from .._core.units import Quantity
from .dtypes import ComputeDtype
from .spec import Bandwidth, Documented, Size, Traceable, Whole, frozen, in_unit

# Those that the engines' rules tell apart, or are known to need no rule.
VENDORS = ("nvidia", "amd", "google")
ARCHITECTURES = ("turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna3", "cdna4", "tpu")

_Word = Annotated[str, AfterValidator(lambda word: re.sub(r"[\s_]+", "-", word.strip().lower()))]
_Peaks = dict[ComputeDtype, Annotated[Quantity, in_unit("FLOP/s")]]


def _by_dtype(peaks: object) -> object:
    if isinstance(peaks, str | Quantity):
        raise KvmathError(f"needs a peak for each dtype, such as {{'bf16': '989 TFLOP/s'}}, not {shown(peaks)}")
    return peaks


class Figures(Tabular, Documented):
    """A spec that prints as its figures, each marked if it is assumed."""

    def _tables(self) -> list[Table]:
        rows = []
        for name in type(self).model_fields:
            if name not in self._provenance and (value := getattr(self, name)) is not None:
                text = ", ".join(f"{key} {item}" for key, item in value.items()) if isinstance(value, dict) else value
                rows.append((name, text, f"assumed: {self.assumed[name]}" if name in self.assumed else ""))
        notes = [*self.notes, *(f"Source: {source}" for source in self.source)]
        return [Table(self.name or type(self).__name__, rows, notes=notes)]


class Hardware(Figures):
    """One GPU. `memory` is what CUDA reports, peaks are dense, and links are one way for each GPU.

    `gpus_per_node` is the most GPUs that `link_bandwidth` (NVLink or its like) joins; a larger group uses
    `network_bandwidth`. `power` is the most that the GPU is rated to draw. Where the CPU shares `memory`,
    `system_memory` is the part to leave to it.

    >>> Hardware(bandwidth="4 TB/s", peak_flops={"bf16": "1 PFLOP/s"}).bandwidth
    4 TB/s
    """

    bandwidth: Bandwidth
    memory: Size | None = None
    system_memory: Size | None = None
    peak_flops: Annotated[_Peaks, BeforeValidator(_by_dtype), frozen, Traceable("figure", "FLOP/s")] | None = None
    link_bandwidth: Bandwidth | None = None
    host_bandwidth: Bandwidth | None = None
    network_bandwidth: Bandwidth | None = None
    gpus_per_node: Whole = 8
    vendor: _Word | None = None
    architecture: _Word | None = None
    sms: Whole | None = None
    registers_per_sm: Size | None = None
    shared_memory_per_sm: Size | None = None
    tensor_memory_per_sm: Size | None = None
    warps_per_sm: Whole | None = None  # the most that are resident, as is the next
    blocks_per_sm: Whole | None = None
    flops_per_clock: Annotated[Quantity, in_unit("FLOP"), Traceable("figure", "FLOP")] | None = None  # an SM's, in bf16
    exps_per_clock: Whole | None = None
    l2: Size | None = None
    l3: Size | None = None
    power: Annotated[Quantity, in_unit("W"), Traceable("figure", "W")] | None = None

    if TYPE_CHECKING:  # figures are given as text or quantities

        def __init__(self, /, **fields: Any) -> None: ...

    @property
    def registers(self) -> Quantity | None:
        """The register files of the whole GPU."""
        return self._all_sms(self.registers_per_sm)

    @property
    def shared_memory(self) -> Quantity | None:
        """The most shared memory that the whole GPU can have."""
        return self._all_sms(self.shared_memory_per_sm)

    def _all_sms(self, each: Any) -> Quantity | None:
        return None if self.sms is None or each is None else self.sms * each
