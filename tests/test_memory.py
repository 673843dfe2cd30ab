"""The estimate of overhead, its range and the verdict. The logs' sources are in benchmarks/startup_logs.jsonl."""

import random
import runpy

import numpy as np
import pytest
from support import GIB, ROOT

import kvmath as km

ERRORS = runpy.run_path(str(ROOT / "benchmarks/memory_error.py"))


def gib(size):
    return size.magnitude / GIB


def start(model, hardware, layout, version=None, max_model_len=8192, **flags):
    deployment = km.Deployment(model, hardware, **layout)
    return km.vllm_startup(deployment, max_model_len=max_model_len, version=version, **flags)


@pytest.mark.parametrize("kind", ["fit", "left out"])
def test_kv_memory_from_scratch_follows_public_logs(kind):
    checks = [ERRORS["check"](log) for log in ERRORS["logs"](kind)]
    errors = np.abs([check.error for check in checks])
    assert np.median(errors) < 0.3
    assert np.quantile(errors, 0.9) < 1.5
    assert np.mean([check.in_range for check in checks]) > 0.9
    assert np.median([check.width for check in checks]) < 4


@pytest.mark.parametrize(
    ("model", "hardware", "layout", "version", "length", "logged"),
    [
        ("gpt-oss-120b", "h100", {}, "0.10", 8192, 65.97),  # Marlin's padding: vllm-project/vllm#23278
        ("gpt-oss-120b", "h100", {}, "0.14", 8192, 64.38),  # Triton's: vllm-project/vllm#33155
        ("gpt-oss-20b", "h100", {"tp": 2}, "0.19", 8192, 7.01),  # of a slice: llm-d-incubation/llm-d-planner
        ("deepseek-v3", "b300", {"dp": 16, "ep": True}, "0.31", 8192, 58.02),  # MLA's copies
        ("glm-5.3", "h200", {"tp": 8, "kv_dtype": "fp8"}, "0.28", "1M", 94.46),  # FlashMLA's workspace
    ],
)
def test_loaded_weights_are_as_logged(model, hardware, layout, version, length, logged):
    assert gib(start(model, hardware, layout, version, length).weights) == pytest.approx(logged, rel=0.015)


def test_a_sorting_sampler_takes_what_was_logged():
    """0.10.2 logged a peak of 5.58 GiB and 0.07 outside torch for 1,024 requests; 0.19 logged 2.68 and 0.27."""
    old, new = (gib(start("qwen3-30b-a3b", "h100", {}, version).overhead) for version in ("0.10", "0.19"))
    assert (old, new) == pytest.approx((5.65, 2.95), abs=0.1)


def test_fewer_requests_shrink_the_sampler_and_the_graphs():
    """LukeJYK/AutoScientists, vllm.log: 13.84 GiB with --max-num-seqs 16 on 0.26."""
    a100 = ("qwen3-30b-a3b", "a100", {"gpu_memory_utilization": 0.9}, "0.26", "128K")
    assert gib(start(*a100, max_num_seqs=16).available_kv) == pytest.approx(13.84, abs=0.3)
    assert gib(start(*a100).available_kv) < 13


def test_eager_mode_frees_graphs_only_where_they_were_charged():
    def freed(version):
        usual, eager = (start("llama-3.1-8b", "h100", {}, version, enforce_eager=eager) for eager in (False, True))
        return gib(eager.available_kv - usual.available_kv)

    assert freed("0.19") == 0
    assert freed("0.32") == pytest.approx(0.9, abs=0.1)  # "CUDA graph pool memory: ... 0.9 GiB (estimated)"


def test_data_parallel_experts_buffer_every_ranks_batch():
    def overhead(version, **layout):
        return gib(start("qwen3-235b-a22b", "h200", {"ep": True, "weight_dtype": "fp8", **layout}, version).overhead)

    one_rank = 8192 * 8 * 4096 * 2 * 2 / GIB  # Triton's two 16-bit workspaces of tokens x top-k x hidden
    assert overhead("0.33", dp=8) - overhead("0.33", dp=4) == pytest.approx(4 * one_rank)
    assert overhead("0.33", dp=8, replicas=2) == overhead("0.33", dp=4)
    assert overhead("0.14", dp=8) == overhead("0.14", dp=4)  # it took a chunk at a time


def test_the_range_holds_a_second_log_of_data_parallel_experts():
    """DeepSeek-V3 at DP8 on B300s, from the write-up of the DP16 log: 133.02 GiB. It was in view for the range."""
    low, high = start("deepseek-v3", "b300", {"dp": 8, "ep": True}, "0.19", 163840).available_kv_range
    assert gib(low) < 133.02 < gib(high)


def test_ranks_gather_each_others_batches_beside_the_experts_rows():
    """Seven batches of 8,192 x 7,168 values come in and go out in 16 bits, beside two rows for each of 8 experts."""
    dp8, dp16 = (start("deepseek-v3", "h200", {"dp": dp, "ep": True}, "0.33", max_num_seqs=8) for dp in (8, 16))
    assert gib(dp16.overhead - dp8.overhead) == pytest.approx(8 * 8192 * 7168 * (2 + 2) * (1 + 8) / GIB)


def test_older_releases_reserve_a_whole_chunk_for_data_parallel_experts():
    """vllm-project/vllm#27426: whatever the batch, VLLM_FUSED_MOE_CHUNK_SIZE x 8 experts x 7,168 x 4 B."""
    small = start("deepseek-v3", "h200", {"dp": 16, "ep": True}, "0.17", max_num_batched_tokens=64)
    assert gib(small.overhead) == pytest.approx(3.5 + 0.25, abs=0.15)


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("-dp 8 --gpu-memory-utilization 0.91 --all2all-backend deepep_high_throughput", 220_000),
        ("-dp 16 --gpu-memory-utilization 0.8 --all2all-backend deepep_high_throughput", 650_000),
        ("-dp 16 --gpu-memory-utilization 0.8 --all2all-backend deepep_low_latency", 786_000),
    ],
)
def test_deepep_leaves_the_pools_that_llm_d_reports(flags, tokens):
    """llm-d's post on GLM-5.2 of 2026-07-22. The release and the batches are assumed, and the pools were in view."""
    line = f"vllm serve glm-5.3 -ep --kv-cache-dtype fp8 --max-model-len 131072 {flags}"
    found = km.diagnose(line, hardware="h200", engine="vllm 0.25")
    assert found.predicted.tokens_per_rank == pytest.approx(tokens, rel=0.1)
    assert found.verdict != "no"
    assert not any("all2all" in note for note in found.notes)


def test_deepeps_low_latency_buffers_have_room_for_a_batch_in_every_expert():
    """DeepEP's four buffers of experts x tokens x hidden in 16 bits, and DeepGEMM's two of hidden and width."""
    flags = {"enforce_eager": True, "max_num_seqs": 1, "all2all_backend": "deepep_low_latency"}
    usual, twice = (
        start("deepseek-v3", "h200", {"dp": 16, "ep": True}, "0.33", **flags, max_num_batched_tokens=tokens)
        for tokens in (None, 512)
    )
    more = 256 * 256 * (4 * 7168 + 7168 + 2048) * 2
    assert gib(twice.overhead - usual.overhead) == pytest.approx(more / GIB, rel=0.02)


def test_an_all_to_all_matters_only_between_dp_ranks_with_ep():
    for layout in {"tp": 8, "ep": True}, {"tp": 4, "dp": 2}:
        chosen = start("deepseek-v3", "h200", layout, all2all_backend="deepep_low_latency")
        assert chosen.available_kv == start("deepseek-v3", "h200", layout).available_kv
    with pytest.raises(km.KvmathError, match="all2all_backend"):
        start("deepseek-v3", "h200", {"tp": 8}, all2all_backend="deepep")
    other = km.diagnose("vllm serve deepseek-v3 -dp 16 -ep --all2all-backend mori", hardware="h200")
    assert "not modelled: --all2all-backend." in " ".join(other.notes)


def test_glm_at_dp8_serves_142k_tokens_with_a_smaller_batch():
    """vLLM's post on GLM-5.3 served that context, and llm-d's ranks held 182,000 to 221,000 tokens."""
    glm = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", draft_tokens=3)
    fit = km.capacity(glm, context=142_000)
    assert (fit.verdict, list(fit.settings)) == ("yes", ["max_num_batched_tokens"])


def test_tritons_mla_kernel_reserves_logits_for_every_split():
    """A 32-head MLA model on this card failed to allocate 23.55 GiB at 256K tokens; 64K has 128 splits, not 376."""
    long, short = (start("kimi-linear", "rtx-pro-6000", {}, "0.33", length) for length in ("256K", "64K"))
    assert gib(long.overhead - short.overhead) == pytest.approx(23.55 * (1 - 128 / 376), abs=0.01)


def test_all_of_the_memory_can_be_asked_for_only_from_0_34():
    def asking(share, version):
        return start("llama-3.1-8b", "h100", {"gpu_memory_utilization": share}, version)

    assert [asking(share, "0.33").verdict for share in (0.95, 0.998, 1)] == ["yes", "tight", "no"]
    assert asking(1, "0.35").verdict == "yes"
    assert asking(1, "0.35").blocks == asking(0.99, "0.35").blocks > asking(0.95, "0.35").blocks  # a margin stays free


def test_reported_failures_get_no_plain_yes():
    assert start("gpt-oss-120b", "h100", {"gpu_memory_utilization": 0.9}, "0.10", "128K").verdict == "no"
    assert start("glm-5.3", "h200", {"tp": 8, "kv_dtype": "fp8"}, "0.28", "1M").verdict == "no"
    assert start("deepseek-v4-pro", "mi300x", {"tp": 8}, "0.28", "1M").verdict == "tight"  # vllm-project/vllm#53961


def test_a_hybrid_needs_a_block_for_each_request():
    refused = start("qwen3.5-27b", "h100", {})
    assert (refused.fits, refused.verdict) == (False, "no")
    assert "max_num_seqs" in " ".join(refused.notes)
    assert start("qwen3.5-27b", "h100", {}, max_num_seqs=64).verdict == "yes"


def test_a_given_pool_has_no_range():
    given = km.Deployment("glm-5.3", "h200", tp=8, kv_dtype="fp8", kv_cache_memory="1 GiB")
    room = km.capacity(given, context=[19_840, 19_904, 19_905])  # 311 blocks of 64 x 53,940 B
    assert room.verdict.tolist() == ["yes", "tight", "no"]
    assert gib(room.kv_budget_low).tolist() == gib(room.kv_budget_high).tolist() == [1, 1, 1]
    assert [gib(end) for end in km.vllm_startup(given, max_model_len=100).available_kv_range] == [1, 1]


def test_a_sweep_turns_from_yes_through_tight_to_no():
    glm, contexts = km.Deployment("glm-5.3", "h200", tp=8, kv_dtype="fp8"), [1000, 550_000, 600_000, 1_000_000]
    swept = km.capacity(glm, context=contexts, engine="vllm 0.33")
    assert swept.verdict.tolist() == ["yes", "tight", "yes", "no"]  # the third with a smaller batch
    singly = [km.capacity(glm, context=context, engine="vllm 0.33") for context in contexts]
    assert swept.verdict.tolist() == [room.verdict for room in singly]
    assert [bool(room.settings) for room in singly] == [False, False, True, False]
    assert swept.kv_budget.magnitude.tolist() == [room.kv_budget.magnitude for room in singly]
    assert {row["engine"] for row in swept.to_rows()} == {"vllm 0.33"}


def test_a_plain_yes_leaves_room_for_the_prefill_reserve():
    """DeepSeek-V4's windows reserve gigabytes that the unpaged size leaves out."""
    v4 = km.Deployment("deepseek-v4-flash", "h200", tp=2, kv_dtype="fp8", gpu_memory_utilization=0.65)
    room = km.capacity(v4, context="128K")
    assert room.per_request < room.kv_budget_low
    assert room.verdict == "tight"


def test_capacity_and_start_up_never_disagree():
    rng, verdicts = random.Random(10), set()
    models = ["llama-3.1-70b", "qwen3-32b", "qwen3-30b-a3b", "gpt-oss-120b", "gemma-3-27b", "deepseek-v3", "glm-5.3"]
    for _ in range(60):
        layout = {"tp": rng.choice([1, 2, 4]), "dp": rng.choice([1, 1, 2]), "pp": rng.choice([1, 1, 2])}
        deployment = km.Deployment(rng.choice(models), rng.choice(["h100", "h200", "b200", "b300"]), **layout)
        version, length = rng.choice(["0.19", "0.28", "0.33", "0.35"]), rng.choice([2048, 32_768])
        try:
            log = km.vllm_startup(deployment, max_model_len=length, version=version)
        except km.KvmathError:  # a layout that the release refuses
            continue
        room = km.capacity(deployment, context=length, engine=f"vllm {version}")
        assert log.fits != bool(room.settings) or not room.fits
        log = km.vllm_startup(deployment, max_model_len=length, version=version, **room.settings)
        assert (room.kv_budget, room.kv_budget_range) == (log.available_kv, log.available_kv_range)
        assert log.available_kv_low <= log.available_kv <= log.available_kv_high
        assert room.verdict == log.verdict
        assert log.verdict == "tight" or log.fits == (log.verdict == "yes")
        assert not room.max_context or km.capacity(deployment, context=room.max_context, engine=f"vllm {version}").fits
        verdicts.add(log.verdict)
    assert verdicts >= {"yes", "no"}


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"draft_model": "llama-3.2-1b", "draft_tokens": 3}, "drafter, llama-3.2-1b"),
        ({"draft_tokens": 3}, "no drafter is counted"),
        ({"lora": km.Lora(adapters=4, rank=16)}, "4 LoRA adapters"),
        ({"weight_offload": "4 GiB"}, "offloaded"),
        ({"model": "gemma-3-27b"}, "towers"),
        ({"model": "qwen3-30b-a3b", "dp": 2}, "all 2 DP ranks"),
    ],
)
def test_both_records_count_and_name_what_else_takes_memory(llama, changes, word):
    deployment = llama.replace(**changes)
    room, log = km.capacity(deployment, context="8K"), km.vllm_startup(deployment, max_model_len="8K")
    assert word in " ".join(room.notes)
    assert word in " ".join(log.notes)
    assert (room.weights, room.kv_budget) == (log.weights, log.available_kv)


@pytest.mark.parametrize(
    "flags", [{"max_num_seqs": 0}, {"enforce_eager": "yes"}, {"max_num_seqs": 512, "max_num_batched_tokens": 256}]
)
def test_bad_flags_are_refused_by_name(llama, flags):
    with pytest.raises(km.KvmathError, match=next(iter(flags))):
        km.vllm_startup(llama, max_model_len="8K", **flags)


def test_a_formula_in_tp_follows_the_buffers_that_tp_brings(llama):
    budget = km.capacity(llama, context=1).kv_budget.formula("tp")
    for tp in 1, 4:
        expected = km.capacity(llama.replace(tp=tp), context=1).kv_budget.magnitude
        assert float(budget.subs(next(iter(budget.free_symbols)), tp)) == pytest.approx(expected)


def test_an_end_of_the_range_has_no_formula_that_would_hold_only_here(llama):
    for end in km.capacity(llama, context=1).kv_budget_low, km.vllm_startup(llama, max_model_len=8).available_kv_high:
        with pytest.raises(km.KvmathError, match="tp also moves"):
            end.formula("tp")


@pytest.mark.parametrize(("model", "layout"), [("glm-5.3", {"tp": 8, "pp": 2}), ("deepseek-v4-flash", {"tp": 4})])
def test_a_layout_that_the_engine_refuses_still_has_a_capacity(model, layout):
    what_if = km.Deployment(model, "b200", kv_placement=km.HiSparse("host-pcie5"), **layout)
    room = km.capacity(what_if, context=1).to_dict()
    assert (room["fits"], room["verdict"], room["limit"]) == (False, "no", "engine")
    assert "does not run this" in " ".join(room["notes"])


def test_tp_splits_an_mlps_activations_and_not_the_residual():
    def overhead(tokens):
        flags = {"max_num_batched_tokens": tokens, "max_num_seqs": 1, "enforce_eager": True}
        return start("llama-3.1-70b", "h100", {"tp": 4}, "0.33", **flags).overhead.magnitude

    assert overhead(3000) - overhead(2000) == pytest.approx(1000 * (14 * 8192 + 3 * 2 * 28_672 / 4))


def test_the_margin_is_the_cuda_context_and_a_gib():
    def overhead(share):
        return gib(start("llama-3.1-8b", "h100", {"gpu_memory_utilization": share}, "0.35", max_num_seqs=1).overhead)

    assert overhead(1) - overhead(0.9) == pytest.approx(0.5 + 1)


def test_a_large_peak_keeps_three_quarters_of_itself_free():
    """KV_CACHE_MARGIN_FRACTION is 0.75. Twice the batch adds its peak once below the margin, and 1.75 times at it."""

    def growth(share):
        layout = {"gpu_memory_utilization": share}
        small, large = (start("llama-3.1-8b", "h100", layout, "0.35", max_num_batched_tokens=n) for n in ("32K", "64K"))
        return gib(large.overhead - small.overhead)

    assert growth(1) == pytest.approx(1.75 * growth(0.8))


def test_graphs_are_captured_for_the_drafts_too():
    """vLLM captures up to 2 x requests x (1 + drafts) tokens: 1, 2, 4, 8 and 16, and with 3 drafts 6 more up to 64."""

    def graphs(drafts):
        server = "llama-3.1-8b", "h100", {"draft_tokens": drafts}, "0.33"
        return gib(
            start(*server, max_num_seqs=8).overhead - start(*server, max_num_seqs=8, enforce_eager=True).overhead
        )

    assert graphs(3) / graphs(0) == pytest.approx(11 / 5)


def test_tritons_padding_of_gpt_oss_matrix_by_matrix():
    """Gate and up grow from 2,880 square to 2,944 square, and down to 3,072 by 2,944, at 4.25 bits a weight."""
    padding = 36 * 128 * (2 * 2944**2 + 3072 * 2944 - 3 * 2880**2) * 4.25 / 8
    loaded = start("gpt-oss-120b", "h100", {}, "0.14").weights
    assert (loaded - km.weight_bytes("gpt-oss-120b")).magnitude == pytest.approx(padding, rel=0.005)


def test_a_pipelines_budget_has_no_formula_in_the_models_layers(llama):
    with pytest.raises(km.KvmathError, match="layers also moves"):
        km.capacity(llama.replace(pp=2), context=1).kv_budget.formula("layers")
