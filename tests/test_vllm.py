import json
import shlex

import pytest
from support import GIB

import kvmath as km
from kvmath.engines import engine_of
from kvmath.engines.pool import Pool, Space
from kvmath.engines.startup import start
from kvmath.specs.view import view_of

# From public start-up logs: the first six in llm-d-incubation/llm-d-planner (accuracy/results/v0.19.0/logs), the next
# in kyuz0/amd-r9700-vllm-toolboxes (benchmarks), and the last two from users' reports.
LOGS = [
    ("llama-3.1-8b", {}, "0.19", 8192, 8192, 58.11, 476_016, 58.11),
    ("llama-3.1-8b", {"tp": 4}, "0.19", 8192, 8192, 67.44, 2_209_792, 269.75),
    ("llama-3.1-8b", {"pp": 2}, "0.19", 8192, 8192, 65.63, 1_075_312, 131.26),
    ("llama-3.3-70b", {"tp": 2, "weight_dtype": "fp8"}, "0.19", 8192, 8192, 37.28, 244_304, 29.82),
    ("qwen3-30b-a3b", {}, "0.19", 8192, 8192, 15.41, 168_288, 20.54),
    ("gemma-3-27b", {}, "0.19", 8192, 8192, 19.53, 36_560, 4.46),
    ("gpt-oss-20b", {}, "0.12", 16384, 2048, 7.11, 155_344, 16.73),
    ("qwen3.5-122b-a10b", {"tp": 2, "kv_dtype": "fp8"}, "0.16", 131072, 8192, 1.73, 75_168, 1.89),
    ("llama-3.1-8b", {}, "0.32", 4096, None, 55.06, 451_056, 110.12),
]


@pytest.mark.parametrize(("model", "layout", "version", "length", "batched", "gib", "tokens", "concurrency"), LOGS)
def test_logged_lines_follow_from_the_logged_memory(model, layout, version, length, batched, gib, tokens, concurrency):
    d = km.Deployment(model, "h100", kv_cache_memory=f"{gib} GiB", **layout)
    log = km.vllm_startup(d, max_model_len=length, version=version, max_num_batched_tokens=batched)
    assert (log.tokens_per_rank, log.concurrency_per_rank) == pytest.approx((tokens, concurrency), rel=0.003)


@pytest.mark.parametrize("log", LOGS[:5], ids=lambda log: log[0])
def test_the_overhead_estimate_stays_near_the_logs_that_set_it(log):
    model, layout, version, length, _, gib, _, _ = log
    d = km.Deployment(model, "h100", gpu_memory_utilization=0.95, **layout)
    assert km.vllm_startup(d, max_model_len=length, version=version).available_kv.magnitude / GIB == pytest.approx(
        gib, abs=0.2
    )


def test_blocks_grow_to_hold_a_state():
    """Logged for a Nemotron 3 Nano geometry: block size 4176, 4,819,104 tokens, 86.16 requests."""
    d = km.Deployment("nemotron-3-nano", "rtx-pro-6000", kv_dtype="fp8", kv_cache_memory="68.97 GiB")
    log = km.vllm_startup(d, max_model_len="256K", version="0.19", prefix_caching=False)
    assert log.block_tokens == 4176
    assert (log.tokens_per_rank, log.concurrency_per_rank) == pytest.approx((4_819_104, 86.16), rel=0.002)


@pytest.mark.parametrize(("version", "block", "tokens"), [("0.23", 1_039_680, 777_734), ("0.33", 1_002_240, 390_373)])
def test_deepseek_v4_as_worked_from_the_source(version, block, tokens):
    d = km.Deployment("deepseek-v4-flash", "h200", tp=4, kv_cache_memory="20 GiB")
    log = km.vllm_startup(d, max_model_len="128K", version=version)
    assert (log.blocks, log.tokens_per_rank) == (20 * GIB // block, tokens)


@pytest.mark.parametrize(
    ("gpu", "dtype", "row"), [("h200", "fp8", 656), ("b200", "fp8", 576), ("rtx-pro-6000", "auto", 656)]
)
def test_the_sparse_row_follows_the_gpu(glm, gpu, dtype, row):
    log = km.vllm_startup(glm.replace(hardware=gpu, tp=8, kv_dtype=dtype, kv_cache_memory="10 GiB"), max_model_len=64)
    assert log.blocks == 10 * GIB // (64 * (78 * row + 21 * 132))


def test_hisparse_packs_twenty_groups(glm):
    d = glm.replace(tp=8, kv_cache_memory="20 GiB", kv_placement=km.HiSparse("host-pcie5"))
    log = km.vllm_startup(d, max_model_len="64K", max_num_batched_tokens=1024)
    assert (log.blocks, log.request_blocks) == (20 * GIB // 209_920, 1024 + 20 * (64 + 32))


@pytest.mark.parametrize(("batch", "window_blocks"), [(2091, 101), (2092, 102)])
def test_a_window_reserves_one_token_less_than_its_size(batch, window_blocks):
    """`SlidingWindowManager.max_admission_blocks`: cdiv(window - 1 + in flight, block) + 1.

    PP2 has three batches in flight, and 127 + 3 x 2,091 tokens are just 100 blocks. Full attention takes 128.
    """
    d = km.Deployment("gpt-oss-20b", "h100", pp=2)
    log = km.vllm_startup(d, max_model_len=8192, max_num_batched_tokens=batch, version="0.35")
    assert (log.block_tokens, log.request_blocks) == (64, 128 + window_blocks)


@pytest.mark.parametrize(("drafts", "window_blocks"), [(0, 3), (3, 4)])
def test_a_decoding_requests_window_has_room_for_its_drafts(drafts, window_blocks):
    """By the same rule, with 1 + drafts tokens in flight.

    3 GiB is 2,048 blocks of 12 layers x 64 tokens x 2 KiB. Full attention takes 16 of them, and the window of the one
    request that prefills takes 17.
    """
    d = km.Deployment("gpt-oss-20b", "h100", draft_tokens=drafts, kv_cache_memory="3 GiB")
    held = km.capacity(d, context=1024, engine="vllm 0.35").max_concurrency
    assert held == 1 + (2048 - (16 + 17)) // (16 + window_blocks)


def test_one_block_is_held_back(llama):
    log = km.vllm_startup(llama.replace(kv_cache_memory="1 GiB"), max_model_len=8192)
    assert (log.fits, log.longest_request) == (False, 8192 - 64)


@pytest.mark.parametrize(
    ("model", "layout", "version", "said"),
    [
        ("llama-3.1-70b", {"pcp": 2}, None, "MLA"),
        ("deepseek-v3", {"pcp": 8, "dcp": 8, "ep": True}, None, "sparse"),
        ("glm-5.3", {"pcp": 8, "dcp": 4, "kv_dtype": "fp8"}, None, "1, pcp or tp x pcp"),
        ("glm-5.3", {"pcp": 8, "dcp": 8, "kv_dtype": "fp8"}, "0.25", "divide tp"),
        ("glm-5.3", {"tp": 8, "dcp": 8}, "0.33", "fp8 KV"),
        ("gpt-oss-120b", {"tp": 16, "dcp": 2}, None, "sliding windows"),
        ("minimax-m2.5", {"tp": 8}, "0.19", "steps of 128; try ep"),
        ("glm-5.3", {"pp": 2, "kv_placement": km.HiSparse("host-c2c")}, None, "PP or DCP"),
        ("minimax-m2.5", {"tp": 4, "draft_tokens": 3}, None, "draft_model"),
        ("qwen3-32b", {"draft_model": "llama-3.2-1b", "draft_tokens": 3}, None, "vocabulary"),
        ("llama-3.1-8b", {"kv_dtype": "q8_0"}, None, "KV format"),
        ("llama-3.1-8b", {"kv_dtype": "2 bit"}, None, "KV format"),
        ("llama-3.1-8b", {}, 0.2, "version"),
        ("llama-3.1-8b", {}, "0.6.3", "version"),
    ],
)
def test_what_vllm_does_not_run_is_refused(model, layout, version, said):
    deployment = km.Deployment(model, "h200", **layout)
    with pytest.raises(km.KvmathError, match=said):
        km.vllm_startup(deployment, max_model_len=4096, version=version)


def test_a_drafter_has_its_own_cache():
    """A public log on 0.24: beside a one-layer EAGLE drafter, 46.77 GiB held 371,536 tokens."""
    drafter = km.transformer(layers=1, heads=32, kv_heads=8, head_dim=128, hidden=4096, ffn=14336, vocab=128_256)
    d = km.Deployment("llama-3.1-8b", "a100", draft_model=drafter, draft_tokens=5, kv_cache_memory="46.77 GiB")
    assert km.vllm_startup(d, max_model_len=4096, version="0.24").tokens_per_rank == pytest.approx(371_536, rel=2e-4)


def test_compressed_attention_has_no_kernel_on_ampere():
    """vLLM sizes the pool, but its FlashMLA backend declares Hopper and Blackwell only."""
    d = km.Deployment("deepseek-v4-flash", "a100", tp=8, kv_cache_memory="20 GiB")
    log = km.vllm_startup(d, max_model_len="32K")
    assert log.tokens_per_rank > 32_768
    assert log.verdict == "no"
    assert km.capacity(d, context=8192).verdict == "no"


def line(model, gpu="h100", engine=None, role=None, **layout):
    """The words of a line, and its notes."""
    view, vllm = view_of(km.Deployment(model, gpu, **{"max_model_len": 8192} | layout)), engine_of(engine)
    return shlex.split(vllm.command(view, role)), " ".join(vllm.command_notes(view, role))


def flag(words, name):
    return words[words.index(name) + 1] if name in words else None


@pytest.mark.parametrize(
    ("gpu", "layout", "nodes"),
    [
        ("h100", {"tp": 8}, None),
        ("h100", {"tp": 8, "pp": 3}, "3"),
        ("h100", {"dp": 12, "ep": True}, "2"),
        ("h100", {"tp": 2, "pp": 3, "dp": 2}, "2"),
        ("h100", {"dp": 32, "replicas": 4, "ep": True}, None),
        ("h100", {"tp": 4, "dp": 3}, "3"),  # two hosts of 6 GPUs would cut a rank in two
        ("gb200", {"tp": 8}, "2"),
    ],
)
def test_a_line_for_several_hosts_counts_them(gpu, layout, nodes):
    words, notes = line("qwen3-235b-a22b", gpu, **layout)
    assert flag(words, "--nnodes") == nodes
    assert ("--headless" in notes) == bool(nodes)


def test_a_release_without_nnodes_uses_ray():
    words, notes = line("llama-3.1-405b", engine="vllm 0.10", tp=8, pp=2)
    assert flag(words, "--distributed-executor-backend") == "ray"
    assert "Ray" in notes


def test_a_hybrid_gets_no_more_requests_than_its_pool_has_blocks():
    """vLLM made 393 blocks of this pool."""
    settings = km.capacity(km.Deployment("qwen3.5-27b", "h200", kv_cache_memory="20 GiB"), context=32768).settings
    words, _ = line("qwen3.5-27b", kv_cache_memory="20 GiB", role="prefill", **settings)
    assert (words[0], flag(words, "--max-num-seqs")) == ("VLLM_SSM_CONV_STATE_LAYOUT=DS", "256")
    assert flag(words, "--kv-cache-memory-bytes") == str(20 * GIB)


@pytest.mark.parametrize(
    ("gpu", "layout", "gib"), [("h200", {"tp": 8}, 800), ("h200", {"pcp": 8}, 100), ("gb200", {"tp": 8}, 400)]
)
def test_hisparses_pools_add_up_to_the_tier(gpu, layout, gib):
    hisparse = km.HiSparse(km.load_tier("host-pcie5").replace(capacity="800 GiB"))
    words, _ = line("glm-5.3", gpu, ep=True, kv_placement=hisparse, **layout)
    assert json.loads(flag(words, "--kv-transfer-config"))["kv_connector_extra_config"] == {"host_pool_gib": gib}


def test_a_rank_holds_no_more_requests_than_its_host_pool():
    hisparse = km.HiSparse(km.load_tier("host-pcie5").replace(capacity="80 GiB"))
    d = km.Deployment("glm-5.3", "h200", pcp=8, ep=True, kv_dtype="fp8", kv_placement=hisparse)
    assert km.capacity(d, context=65_536).max_concurrency == 10 * GIB // (65_536 * 78 * 656)


@pytest.mark.parametrize(
    ("model", "dtype", "named"),
    [
        ("llama-3.1-8b", "fp8", "meta-llama/Llama-3.1-8B"),
        ("deepseek-v3", "fp8", "deepseek-ai/DeepSeek-V3"),
        ("deepseek-v3", "bf16", "YOUR_BF16_CHECKPOINT_OF_deepseek-v3"),
        ("llama-3.1-8b", "int4", "YOUR_INT4_CHECKPOINT_OF_llama-3.1-8b"),
    ],
)
def test_a_line_names_a_checkpoint_only_if_it_has_the_plans_weights(model, dtype, named):
    words, notes = line(model, weight_dtype=dtype)
    assert words[2] == named
    assert (named in notes) == named.startswith("YOUR")
    assert (flag(words, "--quantization") == "fp8") == (named == "meta-llama/Llama-3.1-8B")


def test_a_line_states_a_kv_format_that_the_spec_declares():
    words, _ = line(km.load_model("llama-3.1-8b").replace(kv_dtype="fp8"))
    assert (words[2], flag(words, "--kv-cache-dtype")) == ("meta-llama/Llama-3.1-8B", "fp8")


def test_a_line_has_the_drafter_the_adapters_and_the_offload():
    lora = km.Lora(adapters=4, rank=32, fully_sharded=True)
    words, _ = line("llama-3.1-70b", draft_model="llama-3.2-1b", draft_tokens=3, lora=lora, weight_offload="1.5 GiB")
    drafts = {"method": "draft_model", "model": "meta-llama/Llama-3.2-1B", "num_speculative_tokens": 3}
    assert json.loads(flag(words, "--speculative-config")) == drafts
    assert [flag(words, name) for name in ("--max-loras", "--max-lora-rank", "--cpu-offload-gb")] == ["4", "32", "1.5"]
    assert {"--enable-lora", "--fully-sharded-loras"} <= set(words)


@pytest.mark.parametrize(
    ("model", "prefill", "decode", "engine", "said"),
    [
        ("qwen3.5-122b-a10b", {"tp": 4}, {"tp": 8}, None, "block size"),
        ("llama-3.1-70b", {"tp": 2, "kv_dtype": "nvfp4"}, {"tp": 4, "kv_dtype": "nvfp4"}, None, "nvfp4"),
        ("deepseek-v4-flash", {"pp": 2}, {}, None, "PP"),
        ("llama-3.1-70b", {"pp": 2}, {}, "vllm 0.33", "PP"),
    ],
)
def test_pairs_that_nixl_refuses_only_once_caches_exist(model, prefill, decode, engine, said):
    """Read from vLLM's `nixl/base_worker.py`: a dry run stops before these checks."""
    sides = [view_of(km.Deployment(model, "h200", **layout)) for layout in (prefill, decode)]
    assert said in engine_of(engine).pairing_refusal(*map(engine_of(engine).as_served, sides))


@pytest.mark.parametrize("version", ["0.90", "v1.0.0", "2.3"])
def test_a_later_release_gets_the_newest_rules(version):
    llama = km.Deployment("llama-3.1-8b", "h100")
    later, newest = km.vllm_startup(llama, version=version), km.vllm_startup(llama)
    assert later.tokens_per_rank == newest.tokens_per_rank
    assert any("newest" in note for note in later.notes)
    assert not any("newest" in note for note in newest.notes)


def started(deployment, context, role=None):
    return start(engine_of("vllm 0.35"), view_of(deployment), context, role)


def test_under_dcp_a_prefix_is_found_in_blocks_of_all_the_shards():
    """`resolve_kv_cache_block_sizes`: the scheduler's block is the 64 tokens of a block x dcp."""
    pool = started(km.Deployment("deepseek-v3", "h200", tp=8, dcp=8), 8192).likely.pool
    assert [pool.hit(tokens) for tokens in (511, 512, 1000)] == [0, 512, 512]


def test_a_decode_servers_batch_has_room_to_verify_every_request():
    wide = km.Deployment("deepseek-v3", "gb200", dp=64, ep=True, draft_tokens=3, max_num_seqs=512)
    assert started(wide, 4096, "decode").limits == (512 * (1 + 3), 512)


def test_a_requests_share_is_that_of_the_space_that_runs_out_first():
    """It takes a tenth of 1,000 blocks for each 100 tokens, and one of four recurrent states."""
    pool = Pool({"in_blocks": Space(1000, lambda length: length), "in_states": Space(4, lambda _: 1)})
    assert [pool.share(length) for length in (100, 500)] == [1 / 4, 1 / 2]


def test_requests_shares_fill_the_pool_at_the_count_that_it_holds():
    """Gemma's windows take more while a request prefills, and that room is no request's share."""
    pool = started(km.Deployment("gemma-3-27b", "h100", kv_cache_memory="12 GiB"), 16384).likely.pool
    held = pool.requests(16384)
    assert held * pool.share(16384) <= 1 < (held + 1) * pool.share(16384)
