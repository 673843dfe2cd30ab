"""Where a deployment keeps its KV, other than all in HBM."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from .._core.errors import KvmathError
from .hardware import Hardware
from .layers.blocks import Cache, largest_top_k
from .loading import Source, load_pim_stack, load_tier
from .spec import FieldError, Spec, Whole, real_between
from .tier import PimStack, Tier

_Share = Annotated[float, real_between(0, 1)]


class HiSparse(Spec):
    """Keep sparse attention's history in a tier, and only its indexer keys and `hot_rows` a layer on the GPU.

    `hot_rows` defaults to (2 + draft tokens) x top-k, as in vLLM. `miss_rate` is the share of selected rows that must
    be fetched; its default is interpolated from figures published for a single request.

    >>> HiSparse("host-pcie5", hot_rows="4K").hot_rows
    4096
    """

    tier: Annotated[Tier, BeforeValidator(load_tier)]
    hot_rows: Whole | None = None
    miss_rate: _Share | None = None

    def __init__(self, tier: Tier | Source, **options: Any) -> None:
        super().__init__(tier=tier, **options)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tier.access == "block":
            raise KvmathError(
                f"HiSparse fetches single rows within a decode step, but {self.tier.name or 'this'} is a block tier, "
                "with a latency for each transfer; use a load/store tier such as host-pcie5 or scale-up"
            )
        return self

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(None, self.tier.name or "tier"), *super().__repr_args__()[1:]]


class Pim(Spec):
    """Attend over `hot_share` of the KV inside the memory stacks, or over as much as the PIM layers hold.

    - With no `hot_share`, the GPU and the stacks finish together, as far as their sizes allow.
    - `sites` is how many of the GPU's own stacks an all-PIM device replaces. By default it comes in addition.
    - `migrated_share` of the hot KV changes layers in each step, and is quantised on the way.
    - `replicated_share` of the hot KV is kept in `copies` copies.

    >>> Pim("tokenstack", hot_share=0.5).stack.pim_layers
    4
    """

    stack: Annotated[PimStack, BeforeValidator(load_pim_stack)]
    hot_share: _Share | None = None
    sites: Whole | None = None
    migrated_share: _Share = 0.0
    replicated_share: _Share = 0.0
    copies: Whole = 1

    def __init__(self, stack: PimStack | Source, **options: Any) -> None:
        super().__init__(stack=stack, **options)

    @model_validator(mode="after")
    def _check(self) -> Self:
        stack, name = self.stack, self.stack.name or "this stack"
        if self.sites and stack.capacity_layers:
            raise FieldError(["sites"], f"is for an all-PIM device; {name} has capacity layers, and takes every site")
        if self.sites and self.sites >= stack.stacks:
            raise FieldError(["sites"], f"must leave the GPU at least one of its {stack.stacks} stacks")
        if self.migrated_share and not (stack.capacity_layers and stack.dma_bandwidth):
            raise FieldError(["migrated_share"], f"needs capacity_layers and a dma_bandwidth, which {name} lacks")
        return self

    def left_of(self, gpu: Hardware) -> Hardware:
        """The GPU with only the stacks that it keeps."""
        if not self.sites:
            return gpu
        kept = 1 - self.sites / self.stack.stacks
        return gpu.replace(bandwidth=kept * gpu.bandwidth, memory=gpu.memory and kept * gpu.memory)

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(None, self.stack.name or "stack"), *super().__repr_args__()[1:]]


def check_placement(placement: HiSparse | Pim, caches: list[Cache], model: str) -> None:
    """Refuse a placement that the model's caches do not allow."""
    if isinstance(placement, Pim):
        if not caches:
            raise KvmathError(f"PIM attends over a KV cache, and {model} has none")
        return
    if not (top_k := largest_top_k(caches)):
        raise KvmathError(
            f"HiSparse needs sparse attention, but {model} has no top-k: "
            "it reads its whole cache at every step, so no part of it is cold"
        )
    if (placement.hot_rows or top_k) < top_k:
        raise FieldError(["hot_rows"], f"must hold the {top_k:,} rows that one query selects")
