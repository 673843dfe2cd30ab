"""Floors against measurements, and ops against counts made by hand or by brute force."""

import pytest
from support import measurements

import kvmath as km
from kvmath.formulas.batch import Batch, decode_segment, prefill_segment
from kvmath.formulas.step import Forward
from kvmath.specs.view import view_of


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_no_measured_step_or_gemm_beats_its_floor(gpu):
    data, names = measurements(gpu), ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    for row in data["steps"]:
        d = km.Deployment(km.transformer(**dict(zip(names, data["shapes"][row["model"]], strict=True))), gpu)
        decoding = row["phase"] == "decode"
        step = (
            km.decode(d, context=row["context"], batch=row["batch"])
            if decoding
            else km.prefill(d, tokens=row["context"])
        )
        assert 1 <= row["us"] / step.floor.to("us").magnitude < 3
    for row in data["gemm"]:
        gemm = km.matmul(gpu, **{key: row[key] for key in ("m", "n", "k", "dtype")})
        assert 1 <= row["us"] / gemm.floor.to("us").magnitude < 2.1


@pytest.mark.parametrize(("context", "counted"), [(128, 15_031_197_440), (32768, 19_310_734_848)])
def test_bytes_match_the_dram_counters(llama, context, counted):
    """The readings are described in benchmarks/gpu/README.md."""
    assert km.decode(llama, context=context).bytes.magnitude == pytest.approx(counted, rel=0.003)


def one_layer(**mixer):
    return km.load_model({"schema": 1, "hidden": 64, "vocab": 10, "layers": [{"count": 1, "mixer": mixer}]})


HEADS = {"heads": 2, "kv_heads": 1, "head_dim": 8}
COMPRESSED = {"kind": "compressed", "heads": 2, "head_dim": 8, "rope_dim": 2, "q_rank": 4, "o_groups": 1, "o_rank": 4}
ROWS_SEEN = {
    "full": (HEADS, lambda i: i),
    "window": (HEADS | {"window": 10}, lambda i: min(i, 10)),
    "top-k": (HEADS | {"top_k": 10}, lambda i: min(i, 10)),
    "chunk": (HEADS | {"chunk": 10}, lambda i: (i - 1) % 10 + 1),
    "compressed": (COMPRESSED | {"window": 3, "ratio": 4}, lambda i: min(i, 3) + i // 4),
    "compressed top-k": (COMPRESSED | {"window": 3, "ratio": 4, "top_k": 5}, lambda i: min(i, 3) + min(i // 4, 5)),
}


@pytest.mark.parametrize("kind", ROWS_SEEN)
@pytest.mark.parametrize(("cached", "tokens"), [(0, 1), (0, 37), (9, 1), (10, 1), (7, 6), (50, 25)])
def test_attention_flops_equal_a_count_of_pairs(kind, cached, tokens):
    mixer, rows = ROWS_SEEN[kind]
    d = km.Deployment(one_layer(**mixer), "h100")
    counted = 2 * 2 * (8 + 8) * sum(rows(i) for i in range(cached + 1, cached + tokens + 1))
    assert km.prefill(d, tokens=tokens, cached=cached).ops["attention"].flops.magnitude == counted
    assert km.decode(d.replace(draft_tokens=tokens - 1), context=cached + 1).ops["attention"].flops.magnitude == counted


@pytest.mark.parametrize("kind", ["full", "window", "top-k"])
def test_pcp_charges_its_busiest_rank(kind):
    mixer, rows = ROWS_SEEN[kind]
    chunks = [sum(map(rows, range(4 * n + 1, 4 * n + 5))) for n in range(8)]
    busiest = max(chunks[rank] + chunks[7 - rank] for rank in range(4))
    step = km.prefill(km.Deployment(one_layer(**mixer), "h100", pcp=4), tokens=32)
    assert step.ops["attention"].flops.magnitude == 64 * busiest


def test_a_naive_split_loads_the_last_rank():
    split = km.pcp_imbalance(pcp=4, tokens=32)
    assert (split.paired, split.naive) == (1, pytest.approx(4 * sum(range(25, 33)) / sum(range(1, 33))))


def test_dense_latent_attention_takes_its_cheaper_form():
    d, pairs = km.Deployment("deepseek-v3", "h200"), 4096 * 4097 // 2
    assert km.prefill(d, tokens=4096).ops["attention"].flops.magnitude == 61 * 128 * 2 * (192 + 128) * pairs
    assert km.decode(d, context=4096).ops["attention"].flops.magnitude == 61 * 128 * 2 * (576 + 512) * 4096


def test_experts_read_grow_from_the_active_ones_to_all():
    def experts_read(batch, **layout):
        op = km.decode(km.Deployment("mixtral-8x7b", "h200", **layout), context=1, batch=batch).ops["experts"]
        return op.bytes.magnitude / (32 * 3 * 4096 * 14336 * 2)

    assert [experts_read(1), experts_read(2), experts_read(500)] == pytest.approx([2, 3.5, 8], abs=1e-3)
    assert [experts_read(1, tp=8), experts_read(1, tp=8, ep=True)] == pytest.approx([0.25, 1], abs=1e-3)


def sent(step):
    return step.ops["communication"].bytes.magnitude


def test_tp_reduces_twice_a_layer_and_crosses_nodes_on_the_network():
    for tp, bandwidth in (8, 450e9), (16, 8 * 50e9):  # a node has eight adapters
        step = km.decode(km.Deployment("llama-3.1-70b", "h100", tp=tp), context=1, batch=10)
        assert sent(step) == 160 * 10 * 8192 * 2 * 2 * (tp - 1) / tp
        assert step.ops["communication"].floor.magnitude == pytest.approx(sent(step) / bandwidth)
        assert any("Assumed" in note for note in step.notes) == (tp == 16)


def test_only_what_leaves_the_node_takes_the_network():
    exchange = km.collective("all_to_all", "16 GB", gpus=16, over="h100")
    assert exchange.floor.magnitude == pytest.approx(8e9 / 50e9)
    one_a_node = km.prefill(km.Deployment("llama-3.1-70b", "h100", tp=8, pcp=2), tokens=8192).ops["communication"]
    reduced, gathered = 160 * 4096 * 8192 * 2 * 2 * 7 / 8, 8192 * 80 * 512 / 2
    assert one_a_node.floor.magnitude == pytest.approx(reduced / 450e9 + gathered / 50e9)


def test_a_card_with_no_link_uses_pcie():
    step = km.prefill(km.Deployment("llama-3.1-8b", "l40s", tp=8), tokens=4096)
    assert (step.bound, step.floor.magnitude) == ("link", pytest.approx(sent(step) / 32e9))


def test_experts_are_dispatched_in_fp8_and_combined_in_bf16():
    step = km.decode(km.Deployment("deepseek-v3", "h200", dp=8, ep=True), context=1, batch=8 * 32)
    other_gpus = 7 * (1 - (7 / 8) ** 8)  # that hold at least one of a token's eight experts
    assert sent(step) == pytest.approx(58 * 32 * other_gpus * 7168 * (1 + 2))


def test_separate_servers_exchange_nothing():
    one = km.Deployment("qwen3-30b-a3b", "h200")
    four = km.decode(one.replace(dp=4, replicas=4), context=99, batch=40)
    assert "communication" not in four.ops
    assert four.floor == km.decode(one, context=99, batch=10).floor


def test_pcp_gathers_new_kv_and_does_nothing_for_decode(llama):
    assert sent(km.prefill(llama.replace(pcp=4), tokens=8192)) == 2**30 * 3 / 4
    assert km.decode(llama.replace(pcp=4), context=99).floor == km.decode(llama, context=99).floor


def test_dcp_decode_moves_queries_and_not_the_cache():
    tp8 = km.Deployment("deepseek-v3", "h200", tp=8)
    plain, sharded = (km.decode(d, context="128K") for d in (tp8, tp8.replace(dcp=8)))
    assert sent(sharded) - sent(plain) == 61 * 128 * (576 * 2 + 512 * 2 + 4) * 7 / 8
    assert sharded.ops["attention"].flops == plain.ops["attention"].flops
    assert sharded.ops["attention"].bytes.magnitude == 61 * (16384 * 1152 + 128 * 1088 * 2)


def test_a_step_crosses_every_stage(llama):
    staged = km.decode(llama.replace(pp=4), context=99)
    assert staged.floor == km.decode(llama, context=99).floor
    assert sent(staged) == 3 * 4096 * 2


def test_recurrent_state_is_read_and_written_once():
    d = km.Deployment("qwen3.5-27b", "h200")
    assert km.decode(d, context=9, batch=3).ops["state"].bytes == 2 * km.kv_cache(d.model, context=9, batch=3).state


@pytest.mark.parametrize(
    ("model", "gpu", "stored", "op", "dtype"),
    [
        ("llama-3.1-8b", "h100", "fp8", "mlp", "fp8"),
        ("llama-3.1-8b", "h100", "fp8", "lm_head", "bf16"),
        ("llama-3.1-8b", "a100", "fp8", "mlp", "bf16"),
        ("llama-3.1-8b", "h100", "int4", "mlp", "bf16"),
        ("gpt-oss-20b", "h100", "auto", "experts", "bf16"),
        ("gpt-oss-20b", "b200", "auto", "experts", "fp4"),
        ("glm-5.3", "h200", "auto", "attention", "bf16"),
        ("glm-5.3", "h200", "auto", "indexer", "fp8"),
    ],
)
def test_compute_dtype(model, gpu, stored, op, dtype):
    assert km.decode(km.Deployment(model, gpu, weight_dtype=stored), context=1).ops[op].dtype == dtype


def test_crossover_is_the_first_length_ahead(glm):
    tokens = km.crossover(d := glm.replace(tp=8), "indexer", "attention")
    ops = km.prefill(d, tokens=[tokens - 1, tokens]).ops
    assert (ops["indexer"].flops > ops["attention"].flops).tolist() == [False, True]
    assert km.crossover(d, "attention", "indexer") is None
    with pytest.raises(km.KvmathError, match="indexer"):
        km.crossover(km.Deployment("llama-3.1-8b", "h100"), "indexer", "attention")


def test_experts_across_nodes_send_one_copy_of_a_token_to_each_node():
    step = km.prefill(km.Deployment("deepseek-v3", "h100", dp=32, ep=True), tokens=1024, batch=512)
    other_nodes = 3 * (1 - (3 / 4) ** 8)
    over_the_network = 58 * 16 * 1024 * other_nodes * 7168 * (1 + 2)
    assert step.ops["communication"].floor.magnitude == pytest.approx(over_the_network / 50e9)
    assert step.throughput.magnitude > 4 * 57_674  # what LMSYS measured on each of four nodes, in May 2025
    assert any("to fewer nodes" in note for note in step.notes)


def test_a_prefill_overlaps_its_stages_but_one_token_cannot(llama):
    long, short = (km.prefill(llama.replace(pp=4), tokens=n).floor.magnitude for n in (2**16, 1))
    assert long == pytest.approx(km.prefill(llama, tokens=2**16).floor.magnitude / 4)
    assert short == pytest.approx(2 * (8_030_261_248 - 128_256 * 4096) / 3.35e12)  # all but the embedding, in turn


def test_offloading_starts_in_a_floor_only_when_the_weights_alone_leave_too_little(glm):
    offloaded = glm.replace(dp=8, kv_placement=km.HiSparse("host-pcie5"))
    free = 0.92 * offloaded.hardware.memory.magnitude - km.capacity(offloaded).weights.magnitude
    held = 8 * int(free / (16_384 * (78 * 656 + 21 * 132)))
    full, over = km.decode(offloaded, context=16_384, batch=[held, held + 1]).ops["kv_fetch"].bytes.magnitude
    assert full == 0 < over


def test_a_mixed_step_reads_the_weights_once_and_attends_for_each_segment(llama):
    view = view_of(llama)
    mixed = Forward(view, Batch(decode_segment(view, 1000, 8), prefill_segment(view, 512))).on_gpu
    alone = km.decode(llama, context=1000, batch=8).ops, km.prefill(llama, tokens=512).ops
    assert mixed["mlp"].bytes == 32 * 3 * 4096 * 14336 * 2
    assert mixed["mlp"].flops == 2 * (8 + 512) * 32 * 3 * 4096 * 14336
    assert mixed["lm_head"].flops == 2 * (8 + 1) * 4096 * 128_256
    assert mixed["attention"].bytes == sum(ops["attention"].bytes.magnitude for ops in alone)


def test_each_replicas_experts_see_only_its_own_tokens():
    two_servers = km.Deployment("qwen3-30b-a3b", "h100", dp=4, replicas=2, ep=True)
    routers, routed = 16 * 128 * 2048, 32 * 8 * (3 * 2048 * 768) / 2  # 16 tokens a rank, 32 a server of two GPUs
    assert km.decode(two_servers, context=9, batch=64).ops["experts"].flops.magnitude == 2 * 48 * (routers + routed)


def test_dcp_gathers_heads_across_tp_but_not_across_pcp(glm):
    step = km.decode(glm.replace(tp=2, pcp=4, dcp=8), context="8K")  # all 64 heads, on an eighth of the top 2,048
    assert step.ops["attention"].flops.magnitude == 2 * 78 * 64 * (576 + 512) * 256


def test_pcp_ranks_share_the_dispatch_of_a_decode():
    pcp = km.decode(km.Deployment("deepseek-v3", "h200", pcp=8, ep=True), context=1, batch=64)
    assert sent(pcp) == pytest.approx(58 * (64 / 8) * 7 * (1 - (7 / 8) ** 8) * 7168 * (1 + 2))


def test_pcp_gathers_a_compressed_cache_at_its_compressed_size():
    shapes = {"heads": 8, "head_dim": 512, "rope_dim": 64, "q_rank": 64, "o_groups": 1, "o_rank": 64}
    layers = [{"count": 3, "mixer": {"kind": "compressed", **shapes, "window": 128, "ratio": 4}, "mlp": {"width": 64}}]
    model = km.load_model({"schema": 1, "hidden": 512, "vocab": 99, "layers": layers})
    step = km.prefill(km.Deployment(model, "h100", pcp=2), tokens=4000)
    assert sent(step) == 3 * (4000 + 4000 / 4) * 512 * 2 / 2  # the other rank's half of the window and pooled rows


def test_a_dispatch_across_nodes_can_be_bound_by_the_link_inside_them():
    gpu = km.load_hardware("h100").replace(link_bandwidth="60 GB/s")
    links = km.prefill(km.Deployment("deepseek-v3", gpu, dp=16, ep=True), tokens=100).ops["communication"]
    assert links.floor.magnitude == pytest.approx(58 * 100 * 15 * (1 - (15 / 16) ** 8) * 7168 * (1 + 2) / 60e9)


def test_the_parts_of_a_shard_are_those_of_the_fullest_stage():
    attention = {"heads": 8, "kv_heads": 8, "head_dim": 64}
    mamba = {"kind": "mamba2", "heads": 8, "key_dim": 64, "value_dim": 64, "conv_kernel": 2, "groups": 1}
    model = km.load_model({"schema": 1, "layers": [{"count": 1, "mixer": mixer} for mixer in (attention, mamba)]})
    shard = km.kv_shard(km.Deployment(model, "h100", pp=2), context=[1, 1000])
    assert shard.attention.magnitude.tolist() == [0, 1000 * 8 * 128 * 2]
    assert shard.state.magnitude.tolist() == [(8 * 64 * 64 + 8 * 64 + 2 * 64) * 2, 0]


def test_only_one_dp_rank_sends_a_requests_cache(llama):
    assert any(
        "Fewer GPUs send" in note for note in km.kv_transfer(llama.replace(dp=4), llama.replace(tp=2), tokens=9).notes
    )
    assert not km.kv_transfer(llama.replace(tp=4), llama.replace(tp=2), tokens=9).notes


@pytest.mark.parametrize(
    ("model", "gpu", "kv_dtype", "dtype"),
    [
        ("llama-3.1-8b", "h100", "fp8", "fp8"),
        ("llama-3.1-8b", "b200", "nvfp4", "fp8"),
        ("llama-3.1-8b", "h100", "fp8_per_token_head", "bf16"),
        ("llama-3.1-8b", "a100", "fp8", "bf16"),
        ("deepseek-v3", "h200", "fp8", "fp8"),
        ("glm-5.3", "b200", "fp8_e4m3", "fp8"),
        ("glm-5.3", "h200", "fp8", "bf16"),  # which is fp8_ds_mla, and FlashMLA dequantises that
    ],
)
def test_attention_multiplies_in_fp8_where_kernels_do(model, gpu, kv_dtype, dtype):
    assert km.decode(km.Deployment(model, gpu, kv_dtype=kv_dtype), context=9000).ops["attention"].dtype == dtype


def test_flash_attention_3_does_not_beat_the_fp8_floor():
    """It reaches about 1.2 PFLOP/s on an H100 (arXiv:2407.08608)."""
    op = km.prefill(km.Deployment("llama-3.1-8b", "h100", kv_dtype="fp8"), tokens="16K").ops["attention"]
    assert (op.flops / op.floor).magnitude == pytest.approx(1979e12)


def test_floor_low_reads_one_tokens_experts():
    step = km.decode(km.Deployment("qwen3-30b-a3b", "h100"), context=128, batch=[1, 16])
    beyond_eight = 128 * (1 - (1 - 8 / 128) ** 16) - 8
    saved = 48 * beyond_eight * 3 * 2048 * 768 * 2 / 3.35e12
    assert (step.floor - step.floor_low).magnitude == pytest.approx([0, saved])
    assert "floor_low" in repr(step)
    assert "even routing" in repr(step)
    dense = km.decode(km.Deployment("llama-3.1-8b", "h100"), context=128, batch=16)
    assert dense.floor_low == dense.floor
    assert "floor_low" not in repr(dense)


@pytest.mark.parametrize("layout", [{"dp": 32, "ep": True}, {"weight_offload": "20 GB"}, {"pp": 2, "tp": 2}])
def test_floor_low_is_below_the_floor_whatever_binds(layout):
    server = km.Deployment("qwen3-30b-a3b", "h100", **layout)
    for step in km.decode(server, context=128, batch=4096), km.prefill(server, tokens=256, batch=server.dp):
        assert 0 < step.floor_low.magnitude < step.floor.magnitude
        assert "floor_low" in str(step.floor_low.explain())


def test_a_ring_is_bound_by_its_hops_or_its_link():
    """2(n - 1) hops of 1 us (arXiv:2506.04645, section 2.2.1)."""
    ring = km.collective("all_reduce", km.Quantity([16e3, 1e9], "B"), gpus=8, over="h100", hop_latency="1 us")
    assert ring.floor.magnitude == pytest.approx([14e-6, 1.75e9 / 450e9])
    assert list(ring.bound) == ["latency", "link"]
    assert km.collective("all_gather", "1 KiB", gpus=8, over="h100", hop_latency="2 us").floor.magnitude == 14e-6
    assert not ring.notes
    assert "hop_latency" in km.collective("all_reduce", "1 KiB", gpus=8, over="h100").notes[0]
