"""SGLang's flags that bear on its start-up and are no field of a deployment, and the slices that some of them avoid."""

from collections.abc import Iterator
from typing import Annotated, Any

from ..._core.arguments import naming
from ...specs.layers.attention import CompressedAttention, LatentAttention
from ...specs.model import LayerGroup
from ...specs.spec import Flag, Spec, Whole, once_per_spec, real_between
from ...specs.view import View
from ..checkpoint import scale_group
from ..dialect import Settings
from ..lines import Line
from .families import has

_VARIABLES = {name: f"SGLANG_{name.upper()}" for name in ("allow_overwrite_longer_context_len", "shared_expert_tp1")}


class Flags(Spec):
    """Under SGLang's names, and with its defaults."""

    attention_backend: str | None = None
    disaggregation_mode: str | None = None
    moe_a2a_backend: str | None = None
    moe_dense_tp_size: Whole | None = None
    enable_dp_lm_head: Flag = False
    max_mamba_cache_size: Whole | None = None
    mamba_full_memory_ratio: Annotated[float, real_between(0.001, 1000)] = 0.9
    mamba_radix_cache_strategy: str | None = None
    disable_overlap_schedule: Flag = False
    allow_overwrite_longer_context_len: Flag = False  # a variable, as is the next
    shared_expert_tp1: Flag = False

    @classmethod
    def read(cls, settings: Settings) -> "Flags":
        given = {name: settings.get(name) for name in cls.model_fields}
        given |= {name: str(settings.get(variable)).lower() in ("1", "true") for name, variable in _VARIABLES.items()}
        return cls(**{name: value for name, value in given.items() if value not in (None, "auto", "none", "null")})

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def added_to(self, line: Line) -> Line:
        flags = self.given
        variables = [f"{variable}=1" for name, variable in _VARIABLES.items() if flags.pop(name, False)]
        return line._replace(program=" ".join([*variables, line.program])).edited(flags)


@once_per_spec
def flags_of(view: View) -> Flags:
    """The deployment's own or, if it has none, those without which it would not start."""
    view = view.untraced()
    if (given := view.deployment.sglang_flags) is not None:
        with naming("sglang_flags"):
            return Flags(**given)
    cut = {bool(group.experts) for group in cut_mlps(view, Flags())}
    by_variable = view.has(LatentAttention, CompressedAttention)  # DeepSeek's classes take it
    all_to_all = view.ep and view.gpu.architecture in ("hopper", "blackwell")
    return Flags(
        moe_a2a_backend="deepep" if True in cut and all_to_all else None,
        shared_expert_tp1=True in cut and by_variable and not all_to_all,
        moe_dense_tp_size=1 if False in cut and view.experts else None,
        enable_dp_lm_head=attention_ranks(view) > 1 and draft_method(view) == "dflash",
        allow_overwrite_longer_context_len=outruns_drafter(view),
    )


def attention_ranks(view: View) -> int:
    """The DP ranks inside one TP group. Those of a dense model are separate replicas."""
    return view.ranks if view.experts else 1


def draft_method(view: View) -> str | None:
    if view.drafter:
        return view.drafter.model.drafter or "standalone"
    return ("eagle" if view.model.mtp_layers else "ngram") if view.draft_tokens else None


def outruns_drafter(view: View) -> bool:
    """Whether the context is longer than the drafter's own."""
    longest = view.drafter.model.max_context if view.drafter else None
    return bool(longest and (view.args.max_model_len or view.model.max_context or 0) > longest)


def mlp_slices(view: View, group: LayerGroup, flags: Flags) -> int:
    """Dense MLPs and shared experts are split over the GPUs of all attention ranks, unless a flag keeps them whole."""
    shared = flags.moe_a2a_backend or flags.shared_expert_tp1
    whole = shared if group.experts else view.experts and flags.moe_dense_tp_size == 1
    return 1 if whole else view.tp * attention_ranks(view)


def cut_mlps(view: View, flags: Flags) -> Iterator[LayerGroup]:
    """The layers whose MLP makes no such slices."""
    for group in view.model.layers:
        if group.experts and not view.ep and has(view, "shared expert joins the sliced ones"):
            continue
        slices, width = mlp_slices(view, group, flags), group.mlp and group.mlp.width
        if width and slices > 1 and width % (slices * scale_group(view, group, "mlp")):
            yield group
