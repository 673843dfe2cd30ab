"""SGLang's start-up against public logs, and against what its own wheel (1.0.1) resolved on a stubbed GPU."""

import pytest

import kvmath as km
from kvmath.engines import engine_of
from kvmath.engines.repacking import repacking
from kvmath.specs.view import view_of

GIB = 2**30


@pytest.mark.parametrize(
    ("model", "gpu", "layout", "fraction"),
    [
        ("qwen3-8b", "h100", {}, 0.830),
        ("qwen3-8b", "rtx-4090", {}, 0.697),
        ("qwen3-8b", "b200", {}, 0.854),
        ("qwen3-30b-a3b", "a100", {"tp": 2}, 0.829),
        ("deepseek-v3", "h200", {"tp": 8}, 0.886),
        ("deepseek-v3", "h200", {"dp": 8, "ep": True}, 0.758),
        ("deepseek-v3.2", "b200", {"tp": 8}, 0.844),
        ("deepseek-v4-flash", "h200", {"tp": 8}, 0.897),
        ("qwen3-8b", "h200", {"tp": 8, "pp": 2}, 0.890),
        ("kimi-linear", "h200", {"tp": 2}, 0.906),
    ],
)
def test_the_default_fraction_is_sglangs(model, gpu, layout, fraction):
    assert km.sglang_startup(km.Deployment(model, gpu, **layout)).mem_fraction_static == pytest.approx(
        fraction, abs=0.0011
    )


def test_the_window_pool_is_a_share_of_the_tokens():
    """Two logs in mattbucci/2x-3090-GA102-300-A1-sglang-inference, each with a budget of 10.13 GiB."""
    gemma = km.Deployment("gemma-4-26b-a4b", "rtx-3090", tp=2, weight_dtype="int4", kv_cache_memory="10.13 GiB")
    for ratio, tokens in (None, 117_840), (0.0625, 652_652):
        startup = km.sglang_startup(gemma, swa_full_tokens_ratio=ratio, version="0.5")
        assert startup.tokens_per_rank == pytest.approx(tokens, rel=0.002)


def test_states_take_their_share_first():
    """kvcache-ai/ktransformers#1870: 580,364 tokens in 8.30 GiB, beside 82 slots and their padding in 7.42 GiB."""
    qwen = km.Deployment("qwen3.5-397b-a17b", "rtx-4090", tp=2, kv_cache_memory="15.72 GiB")
    startup = km.sglang_startup(qwen, version="0.5.8")
    assert (startup.tokens_per_rank, startup.max_running_requests) == (pytest.approx(580_364, rel=0.003), 82 // 3)


def test_deepseek_v4s_cell():
    """A log in BBuf/AI-Infra-Auto-Driven-SKILLS: 45.78 GiB held 3,080,960 tokens."""
    flash = km.Deployment("deepseek-v4-flash", "h20", tp=8, kv_cache_memory="45.78 GiB")
    assert km.sglang_startup(flash, version="0.5").tokens_per_rank == pytest.approx(3_080_960, rel=0.005)


def test_sparse_attention_gets_whole_pages_and_its_ranks_share_the_requests():
    sparse = km.Deployment("deepseek-v3.2", "h200", dp=8, ep=True, kv_cache_memory="10 GiB")
    startup = km.sglang_startup(sparse, max_running_requests=200)
    cell = 61 * (576 * 2 + 128 + 4)  # a bf16 latent, and the indexer's fp8 key with its scale
    assert (startup.tokens_per_rank, startup.max_running_requests) == (10 * GIB // (64 * cell) * 64, 200 // 8)


def test_a_lines_flags_set_the_state_slots():
    """MiaAI-Lab/Qwen3.8-27B-SGLang-DGX-Spark#7: 64 slots ran 12 requests of the 16 asked for."""
    line = "sglang serve --model-path Qwen/Qwen3.5-27B --max-running-requests 16 --max-mamba-cache-size 64"
    found = km.diagnose(line, hardware="h200")
    assert found.predicted.max_running_requests == 12
    assert not any("mamba" in note for note in found.notes)
    assert km.diagnose(f"{line} --disable-radix-cache", hardware="h200").predicted.max_running_requests == 16


def test_only_aiter_scales_a_given_fraction():
    line = "sglang serve --model-path meta-llama/Llama-3.1-8B --mem-fraction-static 0.8"
    usual, triton = (
        km.diagnose(line + more, hardware="mi300x").predicted for more in ("", " --attention-backend triton")
    )
    assert (usual.mem_fraction_static, triton.mem_fraction_static) == pytest.approx((0.68, 0.8))


def test_flags_that_are_left_out_are_those_that_it_needs():
    """sgl-project/sglang#24453 started Kimi-K2 on 32 GPUs with these two."""
    room = km.capacity(km.Deployment("kimi-k2", "h200", dp=32, ep=True), context="8K", engine="sglang")
    assert (room.verdict, room.settings) == (
        "yes",
        {"sglang_flags": {"moe_a2a_backend": "deepep", "moe_dense_tp_size": 1}},
    )
    assert "with --moe-a2a-backend deepep --moe-dense-tp-size 1" in repr(room)
    assert "deepep" in str(room.to_rows())


def test_a_later_release_is_known_to_be_newer():
    assert [engine_of(f"sglang {release}").is_newer for release in ("0.5", "1.0", "1.1")] == [False, False, True]


def test_short_requests_fit_where_long_ones_do():
    """A limit of as many requests as the pool holds would leave no pool."""
    for gpu, tp in ("h200", 8), ("h200", 2):
        flash = km.Deployment("deepseek-v4-flash", gpu, tp=tp, kv_dtype="fp8")
        assert set(km.capacity(flash, context=[1, 1000, 8000], engine="sglang").verdict) == {"yes"}
        assert km.capacity(flash, context=100, engine="sglang").max_concurrency > 256


def test_a_sweep_of_contexts_is_its_points():
    amd, contexts = km.Deployment("llama-3.1-8b", "mi300x"), [4096, 65536]
    short, long = (km.capacity(amd, context=context, engine="sglang").kv_budget.magnitude for context in contexts)
    assert list(km.capacity(amd, context=contexts, engine="sglang").kv_budget.magnitude) == [short, long]
    assert short > 1.1 * long


def test_algebra_refuses_a_degree_that_the_estimate_depends_on():
    llama = km.Deployment("llama-3.1-70b", "h100", tp=4)
    for size in km.sglang_startup(llama).available_kv, km.capacity(llama, context=99, engine="sglang").overhead:
        with pytest.raises(km.KvmathError):
            size.formula("tp")


def test_from_scratch():
    """sgl-project/sglang#4760 logged 442,750 tokens on an 80 GB card; InferenceX#2128, weights of 125.65 GiB."""
    llama = km.sglang_startup(km.Deployment("llama-3.1-8b", "h100"), version="0.4.4")
    assert llama.tokens_per_rank == pytest.approx(442_750, rel=0.01)
    assert llama.verdict == "yes"
    pro = km.Deployment("deepseek-v4-pro", "h200", tp=8)
    refused = km.sglang_startup(pro, mem_fraction_static=0.88, version="0.5")
    assert refused.weights.to("B").magnitude == pytest.approx(125.65 * GIB, rel=0.02)
    assert not refused.fits
    assert km.sglang_startup(pro, mem_fraction_static=0.88).verdict == "tight"


def test_it_starts_with_a_pool_shorter_than_the_context():
    llama = km.Deployment("llama-3.1-8b", "h100", kv_cache_memory="1 GiB")
    assert km.sglang_startup(llama).fits
    assert "rejects requests over 8,192" in km.sglang_startup(llama).notes[0]
    assert km.sglang_startup(llama, context_length="16K").verdict == "no"


def test_a_fraction_that_leaves_nothing_for_activations():
    llama = km.Deployment("llama-3.1-8b", "h100")
    verdicts = [km.sglang_startup(llama, mem_fraction_static=share).verdict for share in (0.9, 0.99, 1)]
    assert verdicts == ["yes", "tight", "no"]


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("deepseek-v3", {"tp": 8, "pp": 2, "draft_tokens": 3}, "PP takes no draft"),
        ("qwen3-8b", {"kv_dtype": "nvfp4"}, "no nvfp4 KV"),
        ("glm-5.3", {"tp": 8, "kv_dtype": "fp8_e5m2"}, "no fp8_e5m2 KV"),
        ("deepseek-v3", {"dp": 32, "ep": True}, "no 32 equal slices in steps of 128"),
        ("deepseek-v3", {"tp": 8, "dcp": 2}, "models that only for vLLM"),
        ("gemma-3-27b", {"pp": 2}, "no PP for gemma3"),
        ("mixtral-8x7b", {"dp": 2}, "no DP attention"),
        ("qwen3-30b-a3b", {"dp": 2, "draft_tokens": 3}, "neither from n-grams"),
        ("qwen3.5-27b", {"towers": False}, "no --language-model-only"),
        ("qwen3.5-27b", {"sglang_flags": {"max_mamba_cache": 9}}, "max_mamba_cache_size"),
    ],
)
def test_refusals(model, options, reason):
    with pytest.raises(km.KvmathError, match=reason):
        km.sglang_startup(km.Deployment(model, "h200", **options))


@pytest.mark.parametrize("engine", ["sglang", "sglang 0.5"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3-32b", {"tp": 2, "dp": 4, "weight_dtype": "int4", "kv_dtype": "fp8_e4m3"}),
        ("qwen3-32b", {"tp": 4, "pp": 4, "weight_dtype": "fp8", "lora": km.Lora(adapters=4, rank=32)}),
        ("deepseek-v3", {"tp": 2, "dp": 8, "ep": True, "draft_tokens": 3}),
        ("qwen3.5-27b", {"prefix_caching": False, "enforce_eager": True, "sglang_flags": {"max_mamba_cache_size": 64}}),
    ],
)
def test_a_line_reads_back_as_its_deployment(model, options, engine):
    line = engine_of(engine).command(
        view_of(km.Deployment(model, "h200", **options, max_model_len=8192, max_num_seqs=64))
    )
    read = km.diagnose(line, hardware="h200", engine=engine).deployment
    assert {name: getattr(read, name) for name in options} == options
    assert ("--nnodes 2" in line) == (read.gpus == 16)


def test_dp_attention_as_each_release_spells_it():
    view = view_of(km.Deployment("deepseek-v3", "h200", dp=8))
    assert "--tp-size 8 --attn-dp-size 8" in engine_of("sglang").command(view)
    assert "--tp-size 8 --dp-size 8 --enable-dp-attention" in engine_of("sglang 0.5").command(view)


def test_redundant_experts_even_out_the_gpus():
    uneven = km.Deployment("deepseek-v3", "h200", dp=24, ep=True)
    assert "try redundant_experts=8" in " ".join(km.capacity(uneven, context=99, engine="sglang").notes)
    assert "--ep-num-redundant-experts 8" in engine_of("sglang").command(view_of(uneven.replace(redundant_experts=8)))


def test_weights_are_cast_to_fp8_only_where_16_bits_fit():
    """Qwen3-32B has 65.5 GB in 16 bits."""
    for gpu, casts in ("h100", True), ("l40s", False):
        qwen = km.Deployment("qwen3-32b", gpu, weight_dtype="fp8")
        assert ("--model-path Qwen/Qwen3-32B" in engine_of("sglang").command(view_of(qwen))) == casts
        assert ("needs an fp8 checkpoint" in str(km.sglang_startup(qwen).notes)) != casts


SERVE = "python3 -m sglang.launch_server --model-path"


def test_a_lines_variables_are_read():
    """DeepSeek-V3's shared expert is 2,048 wide: 32 slices would part its 128-wide blocks of scales."""
    line = f"{SERVE} deepseek-ai/DeepSeek-V3 --tp 32 --attn-dp-size 32 --ep 32 --nnodes 4 --moe-dense-tp-size 1"
    for before, verdict in [
        ("", "no"),
        ("SGLANG_SHARED_EXPERT_TP1=0 ", "no"),
        ("SGLANG_SHARED_EXPERT_TP1=1 ", "yes"),
        ("export SGLANG_SHARED_EXPERT_TP1=true\n", "yes"),
        ("docker run -e SGLANG_SHARED_EXPERT_TP1=1 lmsysorg/sglang ", "yes"),
    ]:
        assert km.diagnose(before + line, hardware="h200").verdict == verdict, before


def test_a_variable_lets_the_context_outrun_the_drafter():
    line = f"{SERVE} meta-llama/Llama-3.1-8B --speculative-algorithm STANDALONE --speculative-draft-model-path qwen3-8b"
    assert "longer than the drafter's" in km.diagnose(line, hardware="h200").cause
    assert km.diagnose(f"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 {line}", hardware="h200").verdict == "yes"


@pytest.mark.parametrize("flag", ["", "--quantization fp8"])
def test_no_fix_casts_weights_that_do_not_fit_in_16_bits(flag):
    """Qwen3-32B has 65.5 GB in 16 bits, and an L40S 48."""
    found = km.diagnose(f"{SERVE} Qwen/Qwen3-32B --context-length 4096 {flag}", hardware="l40s")
    fix = next(fix for fix in found.fixes if "fp8" in fix.change)
    assert (found.verdict, fix.change) == ("no", "an fp8 checkpoint")
    assert "--model-path YOUR_FP8_CHECKPOINT_OF_Qwen/Qwen3-32B" in fix.command
    assert km.diagnose(fix.command, hardware="l40s").verdict == fix.verdict


def test_weights_that_fit_in_16_bits_are_cast():
    assert km.diagnose(f"{SERVE} Qwen/Qwen3-32B --quantization fp8", hardware="h100").verdict == "yes"


def test_redundant_experts_are_read():
    line = f"{SERVE} deepseek-ai/DeepSeek-V3 --tp 24 --attn-dp-size 24 --nnodes 3 --moe-a2a-backend deepep"
    even, uneven = (km.diagnose(f"{line} --ep-num-redundant-experts {n}", hardware="h200") for n in (8, 9))
    assert (even.verdict, even.deployment.redundant_experts, uneven.verdict) == ("yes", 8, "no")
    assert uneven.fixes
    assert all(km.diagnose(fix.command, hardware="h200").verdict == fix.verdict for fix in uneven.fixes)
    sliced = km.diagnose(f"{SERVE} Qwen/Qwen3-30B-A3B --tp 2 --ep-num-redundant-experts 8", hardware="h200")
    assert "not modelled: --ep-num-redundant-experts" in " ".join(sliced.notes)


def test_copies_of_experts_are_padded_too():
    usual = km.Deployment("gpt-oss-120b", "h200", tp=2, ep=True)
    once, twice = (repacking(view_of(usual.replace(redundant_experts=n))) for n in (0, 128))
    assert twice == pytest.approx(2 * once)
    assert once > 0


def test_a_flag_that_avoids_a_refusal_is_not_put_down_to_memory():
    wide = km.Deployment("deepseek-v3", "h200", dp=32, ep=True)
    (note,) = (note for note in km.capacity(wide, context=99, engine="sglang").notes if "deepep" in note)
    assert "refuses" in note
    assert "memory" not in note


@pytest.mark.parametrize(
    ("family", "engine", "advised"),
    [
        ("gemma3", "vllm", True),
        ("gemma3", "sglang", False),
        ("gemma4", "sglang", True),
        ("gemma4", "sglang 0.5", False),
    ],
)
def test_leaving_towers_out_is_advised_only_where_it_works(family, engine, advised):
    model = km.load_model("qwen3-8b").replace(family=family, tower_parameters=10**8)
    notes = km.capacity(km.Deployment(model, "h200"), context=99, engine=engine).notes
    (note,) = (note for note in notes if "include the vision" in note)
    assert ("--language-model-only" in note) == advised


def test_loading_copies_mlas_up_projection_whatever_its_format():
    """The wheel built 96,822,527,696 B of parameters. `post_load_weights` then makes w_kc and w_vc, in 16 bits."""
    copies = 61 * 128 * 512 * (128 + 128) * 2
    fp8 = km.sglang_startup(km.Deployment("deepseek-v3.2", "h200", dp=8, ep=True))
    assert fp8.weights.magnitude == pytest.approx(96_822_527_696 + copies, rel=0.002)
    bf16 = km.Deployment("deepseek-v3", "b300", tp=8, weight_dtype="bf16")
    added = km.sglang_startup(bf16).weights - km.capacity(bf16, engine="sglang").weights
    assert added.magnitude == pytest.approx(copies / 8)


def test_at_most_half_as_many_requests_run_as_the_pool_has_tokens():
    """`resolve_max_num_reqs`. A token of Llama 3.1 8B takes 128 KiB, so the pool has 1,024."""
    assert (
        km.sglang_startup(km.Deployment("llama-3.1-8b", "h100", kv_cache_memory="128 MiB")).max_running_requests == 512
    )
