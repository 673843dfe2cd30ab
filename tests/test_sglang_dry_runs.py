"""What SGLang 1.0.1 did on a stubbed GPU. docs/validation.md has the method."""

import json

import pytest
from support import ROOT, TINY

import kvmath as km
from kvmath.engines import engine_of
from kvmath.engines.repacking import Tiles, repacking
from kvmath.specs.view import view_of

RUNS = [json.loads(line) for line in (ROOT / "tests" / "sglang_dry_runs.jsonl").read_text().splitlines()]
SIZED = [run for run in RUNS if run["starts"]]


def name(run):
    return f"{run['model']}-{run['gpu']}"


def deployment(run):
    return km.Deployment(run["model"], run["gpu"], **run["layout"], kv_cache_memory=f"{run.get('available_kv', 0)} B")


@pytest.mark.parametrize("run", SIZED, ids=name)
def test_the_pool_is_sglangs(run):
    startup = km.sglang_startup(deployment(run), **run.get("flags", {}))
    assert startup.mem_fraction_static == pytest.approx(run["fraction"], abs=0.0015)
    assert startup.tokens_per_rank == pytest.approx(run["tokens"], rel=0.03 if "v4" in run["model"] else 0.002)
    assert startup.max_running_requests == pytest.approx(run["requests"], rel=0.002)


# The stub loads no weights, so MXFP4 experts are not in their last form. Of a pipeline it builds only the first stage.
WEIGHED = [
    run for run in SIZED if not run["model"].startswith(("deepseek-v4", "gpt-oss")) and "pp" not in run["layout"]
]


@pytest.mark.parametrize("run", WEIGHED, ids=name)
def test_the_parameters_before_repacking_are_sglangs(run):
    copies = repacking(view_of(deployment(run)), Tiles(), False, True)
    weights = km.sglang_startup(deployment(run)).weights.magnitude - copies
    assert weights == pytest.approx(run["parameter_bytes"], rel=0.015)


@pytest.mark.parametrize("run", [run for run in RUNS if not run["starts"]], ids=name)
def test_what_sglang_refused_is_refused(run):
    with pytest.raises(km.KvmathError, match="does not run"):
        km.sglang_startup(deployment(run), **run.get("flags", {}))


def test_fp8_experts_are_cut_finer_on_hopper_and_padded_on_blackwell():
    """Qwen3-30B-A3B-FP8 had 10,229,336,064 B of parameters on each of four B200s."""
    blocks = km.load_model("minimax-m2.5").weight_dtype
    qwen = km.Deployment(km.load_model("qwen3-30b-a3b").replace(weight_dtype=blocks), "b200", tp=4)
    assert km.sglang_startup(qwen).weights.magnitude == pytest.approx(10_229_336_064, rel=0.002)
    assert km.sglang_startup(qwen.replace(hardware="h100")).weights.magnitude < 8e9
    with pytest.raises(km.KvmathError, match="steps of 128"):
        km.sglang_startup(qwen, version="0.5")


def test_a_family_with_no_class_is_refused():
    with pytest.raises(km.KvmathError, match="no class for falcon"):
        km.sglang_startup(km.Deployment(TINY | {"model_type": "falcon"}, "h100"))


def test_layers_that_share_a_cache_get_their_own_all_the_same():
    def tokens(shared):
        gemma = TINY | {"model_type": "gemma4_text", "num_kv_shared_layers": shared}
        return km.sglang_startup(km.Deployment(gemma, "h100", kv_cache_memory="1 GiB")).tokens_per_rank

    assert tokens(2) == tokens(0)


def test_the_window_pool_must_exceed_a_window():
    """Each layer's row is 512 B. Two layers of the four have windows of 4,096 tokens, and 0.8 rows a token."""
    gemma = TINY | {"model_type": "gemma2", "head_dim": 64, "num_key_value_heads": 2}
    pools = (km.Deployment(gemma, "h100", kv_cache_memory=f"{tokens * 3.6 * 512:.0f} B") for tokens in (5100, 5150))
    assert [km.sglang_startup(pool).verdict for pool in pools] == ["no", "yes"]


def test_a_drafter_with_a_shorter_context_needs_a_variable():
    drafter = km.load_model("llama-3.2-1b").replace(max_context=2048)
    llama = km.Deployment("llama-3.1-8b", "h100", draft_tokens=3, draft_model=drafter)
    with pytest.raises(km.KvmathError, match="longer than the drafter's"):
        km.sglang_startup(llama)
    assert km.sglang_startup(llama, context_length=2048).fits
    assert engine_of("sglang").command(view_of(llama)).startswith("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 python3")


def test_a_drafter_is_priced_at_its_targets_rows():
    """SGLang's pool was the same for Qwen3-0.6B's rows as for the target's, which are half as wide."""
    wide = km.load_model("qwen3-8b")
    qwen = km.Deployment("qwen3-30b-a3b", "h200", tp=2, draft_tokens=3, draft_model=wide)
    startup = km.sglang_startup(qwen.replace(kv_cache_memory="20 GiB"))
    assert startup.tokens_per_rank == 20 * 2**30 // ((48 + 36) * 1024)
    assert km.sglang_startup(qwen).verdict == "no"  # the drafter's pool then takes more than is spare
