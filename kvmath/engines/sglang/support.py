"""The layouts and dtypes that SGLang refuses, and those of its modes that are not modelled."""

from collections.abc import Iterator

from ...specs.layers.attention import CompressedAttention
from ...specs.spec import once_per_spec
from ...specs.view import View
from ..checkpoint import FP8, scale_group
from .defaults import NEWEST, Release
from .families import has
from .flags import attention_ranks, cut_mlps, draft_method, flags_of, mlp_slices, outruns_drafter

_MOST_COMPRESSED_DRAFTS = 9  # that the rings of DeepSeek-V4's compressors hold


@once_per_spec
def refusal(view: View, release: Release) -> str | None:
    checks = _unmodelled, _family, _drafts, _kv_format, _slices
    return next((reason for check in checks for reason in check(view, release)), None)


def _unmodelled(view: View, release: Release) -> Iterator[str]:
    modes = {"prefill context parallelism": view.pcp > 1, "DCP": view.dcp > 1, "HiSparse": view.placement is not None}
    for mode in filter(modes.get, modes):
        yield f"it has {mode}, but kvmath models that only for vLLM"
    if view.lookup_tier:
        yield "kvmath models a lookup_tier only for vLLM"
    if view.gpu.architecture == "tpu":
        yield "its TPU backend is another program"


def _family(view: View, release: Release) -> Iterator[str]:
    family = view.model.family
    if has(view, "no class"):
        yield f"it has no class for {family} models"
    if view.pp > 1 and has(view, "no PP"):
        yield f"it has no PP for {family} models"
    if view.pp > 1 and family.startswith("gemma4") and view.model.lookup_parameters and not view.args.enforce_eager:
        yield "PP with per-layer embeddings needs enforce_eager"
    if attention_ranks(view) > 1 and has(view, "no DP attention"):
        yield f"it has no DP attention for {family} models; separate servers are `replicas`"
    if leaves_towers_out(view, release) and not has(view, "language model only"):
        yield f"it has no --language-model-only for {family} models, so leave the towers in"
    if flags_of(view).disaggregation_mode:
        yield from role_refusals(view, release)


def leaves_towers_out(view: View, release: Release) -> bool:
    return bool(view.model.tower_parameters and not view.deployment.towers and release >= NEWEST)


def role_refusals(view: View, release: Release) -> Iterator[str]:
    if leaves_towers_out(view, release):
        yield "a disaggregated server takes no --language-model-only"


def _drafts(view: View, release: Release) -> Iterator[str]:
    method, flags = draft_method(view), flags_of(view)
    if method and view.pp > 1:
        yield "PP takes no draft tokens"
    if method == "ngram" and (view.has_sparse_mla or view.has(CompressedAttention)):
        yield "sparse attention takes no n-gram drafts"
    if method in ("ngram", "standalone") and attention_ranks(view) > 1:
        yield "DP attention takes drafts neither from n-grams nor from a whole model"
    if method == "dflash" and attention_ranks(view) > 1 and not flags.enable_dp_lm_head:
        yield "DFlash with DP attention needs --enable-dp-lm-head"
    if view.has(CompressedAttention) and view.draft_tokens > _MOST_COMPRESSED_DRAFTS:
        yield f"compressed attention takes at most {_MOST_COMPRESSED_DRAFTS} draft tokens"
    if outruns_drafter(view) and not flags.allow_overwrite_longer_context_len:
        yield "the context is longer than the drafter's own, which needs SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"


def _kv_format(view: View, release: Release) -> Iterator[str]:
    kv, formats = view.kv.name, ["bf16", *sorted(FP8)]
    if view.has_sparse_mla or view.has(CompressedAttention):
        formats.append("fp8_ds_mla")
        if view.gpu.architecture in ("turing", "ampere", "ada"):
            yield "its sparse attention needs Hopper or later"
    else:
        formats += ["fp8_e5m2", "nvfp4"] if (view.gpu.architecture or "").startswith("blackwell") else ["fp8_e5m2"]
    if kv not in formats and kv != view.model.dtype:
        yield f"it has no {kv} KV format for this model and GPU; try {' or '.join(formats[:2])}"


def _slices(view: View, release: Release) -> Iterator[str]:
    flags, gpus = flags_of(view), view.expert_gpus
    for group in cut_mlps(view, flags):
        slices, unit = mlp_slices(view, group, flags), scale_group(view, group, "mlp")
        whole = (
            "--moe-a2a-backend, or for DeepSeek SGLANG_SHARED_EXPERT_TP1=1,"
            if group.experts
            else "--moe-dense-tp-size 1"
        )
        advice = f"; {whole} keeps it whole" if view.experts else ""
        yield f"the {group.mlp and group.mlp.width}-wide MLP makes no {slices} equal slices in steps of {unit}{advice}"
    refines = release >= NEWEST and view.gpu.vendor != "amd" and "fp8" in view.gpu.peak_flops  # a scale to finer blocks
    for group in view.model.layers:
        unit = scale_group(view, group, "experts")
        unit = min(unit, 32) if refines else unit
        if view.has(CompressedAttention) and view.gpu.architecture == "hopper" and release >= NEWEST:
            unit = 128  # for its MXFP4 kernel
        if group.experts and not view.ep and gpus > 1 and group.experts.width % (gpus * unit):
            yield f"the {group.experts.width}-wide experts make no {gpus} equal slices in steps of {unit}; try ep"
    redundant = view.deployment.redundant_experts
    for experts in view.experts if view.ep else ():
        if short := -(experts.count + redundant) % gpus:
            yield f"its experts must spread evenly over {gpus} GPUs; try redundant_experts={redundant + short}"
    if redundant and gpus == 1:
        yield "redundant experts need more than one GPU"
