import contextlib
import random
import re

import pytest
from support import GIB, MODELS

import kvmath as km


@pytest.mark.parametrize(
    ("spare", "fits", "verdict"), [(-5, False, "no"), (-0.15, False, "tight"), (0.15, True, "tight"), (5, True, "yes")]
)
def test_the_verdict_is_tight_on_both_sides_of_the_central_estimate(llama, spare, fits, verdict):
    """A request of 128K tokens takes 16 GiB, and the range is at least 0.3 GiB each way."""
    server = llama.replace(max_num_seqs=64, max_num_batched_tokens=2048, gpu_memory_utilization=0.5)
    excess = km.capacity(server, context="128K").kv_budget.magnitude - (16 + spare) * GIB
    room = km.capacity(server.replace(gpu_memory_utilization=0.5 - excess / 85_017_493_504), context="128K")
    assert (room.fits, room.verdict) == (fits, verdict)


def test_budget_is_what_weights_and_overhead_leave(llama):
    room = km.capacity(llama, context="8K")
    assert room.kv_budget.magnitude == pytest.approx(
        0.92 * 85_017_493_504 - 2 * 8_030_261_248 - room.overhead.magnitude
    )
    assert room.max_concurrency == room.kv_budget.magnitude // GIB


@pytest.mark.parametrize(
    ("changes", "context", "limit"),
    [
        ({}, "256K", "context"),
        ({"model": "llama-3.1-70b"}, 1, "weights"),
        ({"kv_cache_memory": "70 GiB"}, 1, "weights"),
    ],
)
def test_a_what_if_is_answered_and_does_not_fit(llama, changes, context, limit):
    room = km.capacity(llama.replace(**changes), context=context)
    assert (room.fits, room.limit) == (False, limit)


def test_pipeline_leftovers_avoid_the_last_stage():
    d = km.Deployment("llama-3.1-405b", "h200", pp=4)  # 31, 32, 32 and 31 layers
    assert km.capacity(d).weights == 32 * km.weight_bytes(d.model, layer=0)
    assert km.kv_shard(d, context=1).total.magnitude == 32 * 4096


def test_the_last_stage_has_its_own_copy_of_a_tied_table():
    d = km.Deployment("llama-3.2-1b", "h100", pp=2)
    assert km.capacity(d).weights.magnitude == 8 * km.weight_bytes(d.model, layer=0).magnitude + 2 * 2048 * (128256 + 1)


def test_whole_experts_split_unevenly_where_slices_do_not():
    sliced = km.Deployment("mixtral-8x7b", "h200", dp=3)
    extra = km.capacity(sliced.replace(ep=True)).weights - km.capacity(sliced).weights
    assert extra.magnitude == pytest.approx((3 - 8 / 3) * 32 * 3 * 4096 * 14336 * 2)


@pytest.mark.parametrize(
    ("model", "dtype", "row"),
    [
        ("deepseek-v3", "fp8", 576),
        ("deepseek-v3.2", "fp8", 656),
        ("deepseek-v3.2", "fp8_e4m3", 576),
        ("deepseek-v3.2", "nvfp4_ds_mla", 352),
        ("qwen3-32b", "nvfp4", 8 * 144),
        ("qwen3-32b", "int8_per_token_head", 8 * 264),
        ("qwen3-32b", "Float16", 8 * 512),
    ],
)
def test_rows_are_as_wide_as_vllms(model, dtype, row):
    layers = sum(group.count for group in km.load_model(model).layers)
    assert km.kv_cache(model, context=1, kv_dtype=dtype).attention.magnitude == layers * row


@pytest.mark.parametrize(
    ("model", "layout", "said"),
    [
        ("llama-3.1-8b", {"tp": 3}, "try 1, 2, 4, 8, 16, 32"),
        ("minimax-m2.5", {"tp": 6}, "8 KV heads"),
        ("llama-3.1-8b", {"tp": 16, "dcp": 4}, "= 2"),
        ("llama-3.1-8b", {"ep": True}, "no experts"),
        ("mixtral-8x7b", {"dp": 16, "redundant_experts": 8}, "need ep=True"),
        ("mixtral-8x7b", {"dp": 3, "replicas": 2}, "replicas"),
        ("llama-3.1-8b", {"pp": 33}, "32 layers"),
        ("llama-3.1-8b", {"tp": True}, "tp"),
        ("llama-3.1-8b", {"tensor_parallel": 2}, "unknown key"),
        ("llama-3.1-8b", {"kv_dtype": "fp8_ds_mla"}, "latent"),
        ("llama-3.1-8b", {"compute_dtype": "fp4"}, "no fp4 peak"),
        ("llama-3.1-8b", {"kv_cache_memory": 15}, "80 GB"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(model, layout, said):
    with pytest.raises(km.KvmathError, match=said):
        km.Deployment(model, "h100", **layout)


def test_a_whiteboard_spec_names_what_it_lacks():
    model = km.transformer(layers=2, kv_heads=2, head_dim=8, heads=2, hidden=16, vocab=9)
    with pytest.raises(km.KvmathError, match="ffn"):
        km.weight_bytes(model)
    room = km.capacity(km.Deployment(model, km.Hardware(bandwidth="1 TB/s"), kv_cache_memory="1 MiB"), context=8)
    assert (room.weights, room.to_dict()["max_concurrency"], room.fits) == (None, 2**20 // (8 * 128), True)
    with pytest.raises(km.KvmathError, match="peak_flops"):
        km.decode(km.Deployment("llama-3.1-8b", km.Hardware(bandwidth="1 TB/s")), context=1)
    with pytest.raises(km.KvmathError, match="memory"):
        km.capacity(km.Deployment("llama-3.1-8b", km.Hardware(bandwidth="1 TB/s")))


def test_the_context_is_a_symbol_and_a_column_with_its_unit(llama):
    formula = km.capacity(llama, context="8K").per_request.formula("context")
    assert formula.subs(*formula.free_symbols, 3) == 3 * 131_072


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", MODELS)
def test_a_sweep_of_contexts_prints_and_agrees_with_each_point(model, engine):
    pick, contexts, d = random.Random(model + engine).choice, [1024, 2**15, 2**20], None
    layouts = [{}, {"tp": 8}, {"tp": 8, "ep": True}, {"dp": 8, "ep": True}, {"tp": 4, "pp": 2}, {"tp": 8, "dcp": 8}]
    extras = [{}, {"kv_dtype": "fp8"}, {"draft_tokens": 3}, {"kv_cache_memory": "10 GiB"}, {"max_model_len": "16K"}]
    while d is None:
        with contextlib.suppress(km.KvmathError):  # a layout that this model cannot have
            d = km.Deployment(model, pick(["h100", "h200", "b200", "gb10"]), **pick(layouts), **pick(extras))
    for answer, figures in (
        (lambda n: km.capacity(d, context=n, engine=engine), ("verdict", "max_concurrency", "limit")),
        (lambda n: km.estimate(d, input_tokens=n, output_tokens=9, concurrency=4, engine=engine), ("fits",)),
    ):
        swept, points = answer(contexts), [answer(context) for context in contexts]
        assert model in repr(swept)
        for name in figures:
            assert list(getattr(swept, name)) == [getattr(point, name) for point in points]


@pytest.mark.parametrize("hardware", ["h200", "gb10"])
@pytest.mark.parametrize("pool", [None, "10 GiB"])
def test_a_sweep_prints_where_the_overhead_grows_with_the_context(hardware, pool):
    glm = km.Deployment("glm-5.3", hardware, tp=8, ep=True, kv_dtype="fp8", kv_cache_memory=pool)
    assert "8,000 to 32,000" in repr(km.capacity(glm, context=["8k", "32k"]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_num_seqs": 1024}, "a block for each"),
        ({"max_num_seqs": 1024, "max_model_len": "16K"}, "a block for each"),
        ({"max_model_len": "16K"}, "longer than the max_model_len"),
    ],
)
def test_a_sweep_says_why_some_of_its_points_do_not_start(settings, reason):
    hybrid = km.Deployment("qwen3.5-27b", "h100", **settings)
    assert reason in " ".join(km.capacity(hybrid, context=["8K", "1M"]).notes)


def test_a_setting_is_printed_once_and_stays_in_the_notes():
    room = km.capacity(km.Deployment("qwen3.5-27b", "h100"), context="8K")
    assert repr(room).count("--max-num-seqs 256") == " ".join(room.notes).count("--max-num-seqs 256") == 1


@pytest.mark.parametrize("given", [{}, {"max_model_len": "1M"}])
def test_max_context_names_the_batch_that_it_takes(given):
    glm = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", draft_tokens=3, **given)
    room = km.capacity(glm, context="1M")
    named = r"one request, with --max-num-seqs (\d+) --max-num-batched-tokens (\d+) and so a kv_budget of (\S+ GiB)"
    seqs, tokens, budget = re.search(named, " ".join(repr(room).split())).groups()
    log = km.vllm_startup(glm, max_model_len=room.max_context, max_num_seqs=int(seqs), max_num_batched_tokens=tokens)
    assert (room.fits, log.fits, str(log.available_kv)) == (False, True, budget)
