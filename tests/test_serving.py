"""Estimates and their calibration. served_runs.csv has every n-th published run of the catalogue's models."""

import csv
import json

import numpy as np
import pytest
import sympy
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from support import ROOT, TINY, ideal, measurements

import kvmath as km
from kvmath.cli.main import main

LOAD = {"input_tokens": 2048, "output_tokens": 512}
RUNS = list(csv.DictReader((ROOT / "tests" / "served_runs.csv").read_text().splitlines()))


def errors(group, field, column):
    found = []
    for row in (row for row in RUNS if row["group"] in group.split()):
        prefill, servers = (
            km.Deployment(
                row["model"],
                row["hardware"],
                weight_dtype=row["weight_dtype"],
                kv_dtype=row["kv_dtype"],
                **{k: k == "ep" or int(n) for k, n in (item.split("=") for item in row[side].split())},
            )
            for side in ("prefill", "layout")
        )
        load = {key: row[key] for key in ("input_tokens", "output_tokens", "concurrency")}
        served = km.estimate(km.Disaggregated(prefill, servers) if row["prefill"] else servers, **load)
        found.append(abs(getattr(served, field).to("ms").m / float(row[column]) - 1))
    return found


@pytest.mark.parametrize(
    ("group", "field", "column", "median", "worst"),
    [
        ("dense", "tpot", "tpot_ms", 0.12, 0.3),
        ("moe", "tpot", "tpot_ms", 0.15, 0.35),
        ("pair", "tpot", "tpot_ms", 0.15, 0.4),
        ("unloaded", "ttft", "ttft_ms", 0.18, 0.45),
        ("dense moe", "ttft_loaded", "ttft_ms", 0.4, 1.4),
        ("crowded", "tpot", "tpot_ms", 0.2, 0.2),
        ("crowded", "ttft_loaded", "ttft_ms", 0.2, 0.5),
    ],
)
def test_published_runs_that_were_among_those_fitted(group, field, column, median, worst):
    found = errors(group, field, column)
    assert np.median(found) <= median
    assert max(found) <= worst


def test_wide_expert_parallelism():
    """LMSYS, 2025-05-05-large-scale-ep: 57,674 prompt token/s a node on EP32, and 22,282 output on EP72."""
    wide = km.Deployment("deepseek-v3", "h100", dp=32, ep=True)
    prompts = km.estimate(wide, input_tokens=1024, output_tokens=1, concurrency=512).throughput.m
    assert 1024 * prompts == approx(4 * 57_674, rel=0.2)
    pair = km.Disaggregated(wide.replace(dp=32 * 64, replicas=64), wide.replace(dp=72))
    served = km.estimate(pair, input_tokens=1000, output_tokens=2000, concurrency=72 * 256)
    assert served.throughput.m == approx(9 * 22_282, rel=0.2)


@pytest.mark.parametrize(("cached", "least", "most"), [(65_536, 1.03, 1.12), (253_952, 1.08, 1.3)])
def test_dcp_adds_about_what_the_glm_post_measured(glm, cached, least, most):
    """It measured 6% and 15%, which are not among what is fitted."""
    load = {"input_tokens": cached + 2048, "output_tokens": 1, "prefix_hit": cached / (cached + 2048)}
    load["calibration"] = km.load_calibration().replace(tokenising="0 s")  # it timed the chunk alone
    with_dcp, without = (km.estimate(glm.replace(pcp=8, dcp=n, draft_tokens=3), **load).ttft.m for n in (8, 1))
    assert least <= with_dcp / without <= most


def test_ideal_constants_give_the_floor(llama):
    d = llama.replace(tp=2)
    served = km.estimate(d, **LOAD, calibration=ideal())
    step = km.decode(d, context=2304)
    assert (served.tpot_floor, served.tpot.m) == (step.floor, approx(step.serial.m))
    assert served.ttft.m == served.ttft_loaded.m == approx(km.prefill(d, tokens=2048).serial.m)
    assert served.throughput.m == approx(512 / (served.ttft.m + 511 * step.serial.m))


def test_a_prompt_in_a_decode_step_does_not_read_the_weights_again(llama):
    """64 prompt tokens and 8 decoding ones are far below the ridge, so the prompt adds little more than its KV."""
    served = km.estimate(llama, input_tokens=64, output_tokens=64, concurrency=8, calibration=ideal())
    assert 1 < served.tpot.m / served.tpot_floor.m < 1.005


def added(deployment, field, load, **constants):
    first, second = (km.estimate(deployment, **load, calibration=c) for c in (ideal(), ideal(**constants)))
    return getattr(second, field).m - getattr(first, field).m


def test_each_constant_adds_what_its_equation_says(llama):
    mixtral, prompt = km.Deployment("mixtral-8x7b", "h100", tp=2), {"input_tokens": 4096, "output_tokens": 1}
    expert = 3 * 4096 * 14336
    assert added(mixtral, "ttft", prompt, expert_padding=64) == approx(2 * 64 * 32 * 8 * expert / 2 / 989e12)
    shuffled = 32 * 4096 * 2 * 4096 * 2  # layers x tokens x active experts x width x 2 B
    assert added(mixtral, "ttft", prompt, expert_passes=3) == approx(3 * shuffled / 3.35e12)
    assert added(mixtral.replace(ep=True), "ttft", prompt, expert_passes=3) == approx(3 * shuffled / 3.35e12)
    dealt = mixtral.replace(tp=1, dp=2, ep=True)
    assert added(dealt, "ttft", prompt, expert_passes=3) == approx(3 * shuffled / 2 / 3.35e12)
    matrices = 2 * 4096 * 32 * (expert + 2 * 4096 * 4096 + 2 * 4096 * 1024)
    assert added(llama, "ttft", prompt, reuse="600 FLOP/B") == approx(matrices / 600 / 3.35e12, rel=1e-3)
    attention = 4 * 32 * 4096 * 4096 * 4097 / 2
    assert added(llama, "ttft", prompt, attention_reuse="300 FLOP/B") == approx(attention / 300 / 3.35e12)
    assert added(llama, "tpot", LOAD | {"concurrency": 10}, request_time="20 us") == approx(200e-6)
    assert added(llama.replace(tp=8), "tpot", LOAD, exchange_latency="50 us") == 0
    assert added(llama.replace(tp=16), "tpot", LOAD, exchange_latency="50 us") == approx(64 * 50e-6)
    assert added(mixtral.replace(tp=1, dp=2), "tpot", LOAD, exchange_latency="50 us") == approx(64 * 50e-6)
    step = km.decode(llama, context=2304, batch=4).floor.m
    assert added(llama, "ttft_loaded", LOAD | {"concurrency": 4}, waiting_steps=2) == approx(2 * step * 3 / 4)


def test_an_exchange_hides_behind_kernels_only_across_nodes(glm):
    assert added(glm.replace(dp=8), "tpot", LOAD, overlap=0.5) == 0
    wide = glm.replace(dp=16)
    sent = 75 * 8 * 6144 * 3 * 15 / 16 * 8 / 15  # layers x copies x width x (1 + 2 B), of which 8/15 leave the node
    assert added(wide, "tpot", LOAD, overlap=0.5) == approx(-0.5 * sent / 50e9)


def test_decode_sends_a_copy_for_each_expert_and_prefill_one_for_each_node(glm):
    """At half the link's peak, sending takes its own time again."""
    wide, value = glm.replace(dp=16), 75 * 6144 * 3 / 50e9
    decode, prefill = 8 * 15 / 16 * 8 / 15 * value, 255 / 256 * value  # for each token: 4 copies leave the node, or 1
    assert added(wide, "tpot", LOAD, link_efficiency=0.5) == approx(decode)
    assert added(wide, "ttft", LOAD, link_efficiency=0.5) == approx(2048 * prefill)


def test_the_gathers_of_every_chunk_add_to_a_slow_launch():
    mixtral = km.Deployment("mixtral-8x7b", "h100", pcp=2)
    served = km.estimate(mixtral, input_tokens=2 * 8192, output_tokens=1, calibration=ideal(launch_time="70 ms"))
    assert served.ttft.m == approx(32 * 8 * 10e-3 + 2 * 8192 * 131_072 / 2 / 450e9)


def test_a_prompt_holds_up_every_micro_batch_behind_it(llama):
    """One chunk goes round both stages, and the other micro-batch cannot pass it. Two chunks go side by side."""
    d, load = llama.replace(pp=2), {"input_tokens": 8192, "calibration": ideal()}
    stage = km.prefill(d, tokens=8192).serial.m / 2
    served = km.estimate(d, **load, output_tokens=512, concurrency=9)
    assert (served.tpot - served.tpot_floor).m == approx(8 * 2 * stage / 512, rel=0.05)
    halves = km.estimate(d.replace(max_num_batched_tokens=4096), **load, output_tokens=512, concurrency=9)
    assert (halves.tpot - halves.tpot_floor).m == approx(8 * stage / 512, rel=0.1)
    pair = km.estimate(km.Disaggregated(d, llama), **load, output_tokens=64, concurrency=4096)
    assert pair.throughput.m / 64 == approx(1 / stage, rel=1e-3)


def test_a_short_moe_prefill_waits_for_its_launches(llama):
    mixtral, slow = km.Deployment("mixtral-8x7b", "h100", tp=2), ideal(launch_time="7 ms")
    ttft = km.estimate(mixtral, input_tokens=np.array([8, 128, 512]), output_tokens=1, calibration=slow).ttft.m
    assert ttft[0] < 0.02
    assert ttft[1:] == approx(32 * 8 * 1e-3)  # 4 matrices of attention, a router and an expert's 3
    assert added(llama, "ttft", LOAD, launch_time="7 ms") == 0


def test_chunks_overlap_the_stages_of_a_pipeline():
    """Four chunks of 8,192 on four stages: a quarter of each, and three quarters of the last."""
    d = km.Deployment("llama-3.1-70b", "h100", pp=4)
    chunks = [km.prefill(d, tokens=8192, cached=8192 * n).serial.m for n in range(4)]
    served = km.estimate(d, input_tokens=32_768, output_tokens=1, calibration=ideal())
    assert served.ttft.m == approx(sum(chunks) / 4 + 3 / 4 * chunks[-1])


def test_a_separate_drafter_pays_for_its_layers():
    d = km.Deployment("llama-3.1-8b", "h100", draft_model="llama-3.2-1b", draft_tokens=3)
    load = LOAD | {"acceptance_length": 1}
    assert added(d, "tpot", load, layer_time="10 us") == approx((32 + 3 * 16) * 10e-6)


def test_requests_that_the_cache_does_not_hold_wait(llama):
    small = llama.replace(kv_cache_memory="4 GiB")  # 32,768 tokens: 21 requests at their mean length of 1,536
    served = km.estimate(small, input_tokens=1024, output_tokens=1024, concurrency=np.array([21, 42, 210]))
    assert served.running.tolist() == [21, 21, 21]
    assert served.tpot.m == approx(served.tpot.m[0])
    assert served.throughput.m == approx(served.throughput.m[0], rel=0.02)
    assert served.ttft_loaded.m[1:] == approx(1024 * served.tpot.m[0] * np.array([1, 9]), rel=0.02)
    assert "the rest wait" in served.notes[-1]


def test_prompts_that_the_token_budget_does_not_take_wait(llama):
    """With one token of output, 64 clients get a turn every 64 prefills."""
    served = km.estimate(llama, input_tokens=8192, output_tokens=1, concurrency=64, calibration=ideal())
    assert (served.running, served.ttft_loaded.m) == (1, approx(64 * served.ttft.m, rel=0.01))


def test_notes_on_admission(llama):
    assert "one at a time" in km.estimate(km.Deployment("llama-3.1-70b", "h100"), **LOAD).notes[-1]
    assert (
        "max_num_seqs allows fewer" in km.estimate(llama, input_tokens=64, output_tokens=64, concurrency=2000).notes[-1]
    )


def test_a_gpu_with_no_stated_memory_admits_everything():
    gpu = km.Hardware(bandwidth="1 TB/s", peak_flops={"bf16": "100 TFLOP/s"})
    served = km.estimate(km.Deployment("llama-3.1-8b", gpu), **LOAD, concurrency=2000)
    assert (served.running, served.fits) == (2000, None)


def test_a_pair_adds_the_transfer_and_decodes_undisturbed():
    side = km.Deployment("llama-3.1-70b", "h100", tp=8)
    served = km.estimate(km.Disaggregated(side, side), **LOAD, concurrency=np.array([1, 8]), calibration=ideal())
    transfer = 2048 * 327_680 / 8 / 50e9  # a GPU's share of the KV, over the network
    assert served.ttft.m[0] == served.ttft_loaded.m[0] == approx(km.prefill(side, tokens=2048).serial.m + transfer)
    assert served.tpot.m == approx(km.decode(side, context=2304, batch=np.array([1, 8])).serial.m)
    assert served.ttft_loaded.m[1] > served.ttft.m[1]
    alone = km.estimate(km.Disaggregated(side, side), input_tokens=np.arange(1, 50), output_tokens=200)
    assert alone.ttft_loaded.m.tolist() == alone.ttft.m.tolist()


def test_each_gpu_of_a_decode_server_takes_in_the_whole_latent_cache():
    """TP does not split MLA's 576 values a layer, though eight senders could share the work."""
    side = km.Deployment("deepseek-v3", "h200", tp=8)
    paired, alone = (km.estimate(d, **LOAD, calibration=ideal()).ttft.m for d in (km.Disaggregated(side, side), side))
    assert paired - alone == approx(2048 * 61 * 576 * 2 / 50e9)


def test_a_pair_is_held_to_its_slowest_part(llama):
    load = {"input_tokens": 8192, "output_tokens": 64, "concurrency": 4096, "calibration": ideal()}
    served = km.estimate(km.Disaggregated(llama.replace(dp=2), llama), **load)
    assert served.throughput.m / 64 == approx(2 / km.prefill(llama, tokens=8192).floor.m, rel=1e-3)
    assert served.running == np.ceil(served.throughput.m * served.tpot.m) < 16
    assert "Prefill cannot keep up" in served.notes[-1]
    assert not any("KV cache holds" in note for note in served.notes)

    small = llama.replace(kv_cache_memory="2.1 GiB")  # two requests
    served = km.estimate(km.Disaggregated(llama.replace(dp=2), small), **load)
    assert (served.running, served.throughput.m) == (2, approx(2 / served.tpot.m))

    remote = llama.replace(hardware=llama.hardware.replace(gpus_per_node=1, network_bandwidth="1 GiB/s"))
    served = km.estimate(km.Disaggregated(remote.replace(dp=2), remote), **load)
    assert served.throughput.m / 64 == approx(1, rel=1e-3)  # a prompt's KV is 1 GiB
    served = km.estimate(km.Disaggregated(remote.replace(dp=5), remote.replace(dp=3)), **load)
    assert served.throughput.m / 64 == approx(3, rel=1e-3)


def test_a_pairs_prefill_queue_is_m_d_1(llama):
    """With long outputs and many clients, arrivals are nearly Poisson: the wait is S u / (2 (1 - u))."""
    pair = km.Disaggregated(llama, llama.replace(dp=7))
    served = km.estimate(pair, input_tokens=8192, output_tokens=4000, concurrency=150, calibration=ideal())
    service = km.prefill(llama, tokens=8192).floor.m
    busy = served.throughput.m / 4000 * service
    assert 0.3 < busy < 0.8
    assert (served.ttft_loaded - served.ttft).m == approx(service * busy / (2 * (1 - busy)), rel=0.01)


def test_the_ttft_range_reaches_a_burst_in_which_half_of_the_others_come_first(llama):
    """Nine clients send at once, so on average a prompt is the fifth to be prefilled."""
    load = {"input_tokens": 8192, "output_tokens": 4000, "concurrency": 9, "calibration": ideal()}
    prefill = km.prefill(llama, tokens=8192).floor.m
    for servers in llama, km.Disaggregated(llama, llama):
        served = km.estimate(servers, **load)
        assert (served.ttft_high - served.ttft).m == approx(4 * prefill, rel=0.05)


def test_a_pair_fits_only_if_both_sides_do():
    large = km.Deployment("llama-3.1-70b", "h100", tp=4)
    assert [km.estimate(km.Disaggregated(large.replace(tp=n), large), **LOAD).fits for n in (1, 4)] == [False, True]


@settings(max_examples=25)
@given(
    model=st.sampled_from(["llama-3.1-70b", "deepseek-v3", "gpt-oss-120b", "qwen3.5-122b-a10b"]),
    layouts=st.lists(st.fixed_dictionaries(dict.fromkeys(["tp", "pp", "dp"], st.sampled_from([1, 2, 8]))), min_size=1),
    prompt=st.integers(1, 100_000),
    output=st.integers(1, 2000),
)
def test_any_loop_keeps_littles_law_and_its_floors(model, layouts, prompt, output):
    sides = [km.Deployment(model, "h200", **layout) for layout in layouts[:2]]
    servers, clients = km.Disaggregated(*sides) if sides[1:] else sides[0], np.array([1, 7, 100, 3000])
    served = km.estimate(servers, input_tokens=prompt, output_tokens=output, concurrency=clients)
    assert served.throughput.m * (served.ttft_loaded.m + (output - 1) * served.tpot.m) == approx(clients * output)
    assert np.all((served.tpot_floor <= served.tpot_low) & (served.tpot_low <= served.tpot))
    assert np.all((served.ttft_floor <= served.ttft) & (served.ttft <= served.ttft_loaded))
    assert np.all((served.ttft_range[0] <= served.ttft_loaded) & (served.ttft_loaded <= served.ttft_range[1]))
    assert np.all((served.running >= 1) & (served.running <= clients))
    one = km.estimate(servers, input_tokens=prompt, output_tokens=output, concurrency=100)
    assert (one.tpot.m, one.ttft_loaded.m) == approx((served.tpot.m[2], served.ttft_loaded.m[2]))


def test_a_formula_holds_at_other_degrees_and_loads(llama):
    llama = llama.replace(kv_cache_memory="20 GiB")
    formula = km.estimate(llama, **LOAD, concurrency=8).tpot.formula("tp", "concurrency")
    at = sympy.lambdify(sorted(formula.free_symbols, key=str), formula, "math", cse=True)
    for tp, concurrency in (1, 1000), (4, 64):
        assert at(concurrency, tp) == approx(km.estimate(llama.replace(tp=tp), **LOAD, concurrency=concurrency).tpot.m)
    with pytest.raises(km.KvmathError, match="found by search"):
        km.estimate(km.Disaggregated(llama, llama), **LOAD).tpot.formula("concurrency")


def test_memory_in_a_formula_is_never_an_ops_time(llama):
    with pytest.raises(km.KvmathError, match="did you mean memory_time"):
        km.estimate(llama, **LOAD).ttft.formula("memory")


def test_a_pairs_formula_leaves_the_node_when_its_gpus_do(llama):
    def ttft(tp):
        return km.estimate(km.Disaggregated(*[llama.replace(tp=tp)] * 2), **LOAD).ttft

    formula = ttft(2).formula("tp")
    assert float(formula.subs(*formula.free_symbols, 8)) == approx(ttft(8).m)


def test_a_model_with_no_cache_is_estimated_but_not_paired_or_paged():
    model = km.Model(hidden=512, vocab=1000, layers=[{"count": 6, "mlp": {"width": 1024}}])
    d = km.Deployment(model, "h100")
    assert km.estimate(d, **LOAD, concurrency=9).running == 9
    assert "bytes = weights" in str(km.decode(d, context=9).explain(detail="brief"))
    with pytest.raises(km.KvmathError, match="no cache"):
        km.estimate(km.Disaggregated(d, d), **LOAD)
    with pytest.raises(km.KvmathError, match="no cache"):
        km.vllm_startup(d, max_model_len=8)


def test_an_estimate_passes_on_what_is_doubtful_of_its_model(llama):
    fp32 = llama.replace(model=TINY | {"torch_dtype": "float32"})
    assert any("fp32" in note for note in km.estimate(fp32.replace(hardware="tpu-v6e"), **LOAD).notes)
    assert km.estimate(fp32, **LOAD).tpot == km.estimate(llama.replace(model=TINY), **LOAD).tpot  # vLLM loads 16 bits


def command(capsys, *options):
    with pytest.raises(SystemExit):
        main(["estimate", "llama-3.1-8b", "h100", "--input-tokens", "2K", "--output-tokens", "512", *options])
    return capsys.readouterr()


@pytest.mark.parametrize("text", ["dp=3,hardware=h200", "DP = 3, Hardware=h200", "dp=3 hardware=h200"])
def test_the_command_takes_a_prefill_side(llama, capsys, text):
    printed = json.loads(command(capsys, "--tp", "2", "--prefill", text, "--concurrency", "8,16,32", "--json").out)
    pair = km.Disaggregated(llama.replace(hardware="h200", dp=3), llama.replace(tp=2))
    assert printed["ttft_loaded"]["value"] == approx(km.estimate(pair, **LOAD, concurrency=[8, 16, 32]).ttft_loaded.m)


def test_a_pairs_rows_name_both_sides(capsys):
    (row,) = csv.DictReader(command(capsys, "--tp", "2", "--prefill", "dp=3", "--csv").out.splitlines())
    assert [row[key] for key in ("tp", "dp", "prefill_tp", "prefill_dp")] == ["2", "1", "1", "3"]


@pytest.mark.parametrize(("text", "said"), [("tp4", "did you mean tp"), ("tp=2,tp=4", "once"), ("tp=3", "divide")])
def test_a_bad_prefill_side_is_refused(capsys, text, said):
    assert said in command(capsys, "--prefill", text).err


def test_prefix_hits_shorten_the_prefill(llama):
    assert km.estimate(llama, **LOAD, prefix_hit=0.75).ttft_floor == km.prefill(llama, tokens=512, cached=1536).floor
    assert km.estimate(llama, **LOAD, prefix_hit=1).ttft_floor == km.prefill(llama, tokens=1, cached=2047).floor


def test_acceptance_divides_the_step(glm):
    d = glm.replace(tp=8, draft_tokens=3)
    one, three = (km.estimate(d, **LOAD, acceptance_length=length) for length in (1, 3))
    assert one.tpot.magnitude == approx(3 * three.tpot.magnitude)
    assert km.estimate(d, **LOAD).tpot_floor == one.tpot_floor / 4
    assert "Assumed: an acceptance length" in km.estimate(d, **LOAD).notes[-1]
    with pytest.raises(km.KvmathError, match="draft_tokens"):
        km.estimate(d, **LOAD, acceptance_length=5)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tp": 4, "pp": 2}, "PP"),
        ({"pcp": 8}, "PCP"),
        ({"draft_model": "llama-3.2-1b", "draft_tokens": 3}, "separate drafter"),
        ({"weight_offload": "4 GB"}, "offloaded weights"),
        ({"hardware": "mi300x"}, "cdna3"),
        ({"kv_placement": km.HiSparse("host-c2c")}, "offload"),
    ],
)
def test_an_estimate_says_when_it_is_outside_its_calibration(glm, changes, said):
    assert km.estimate(glm.replace(tp=8), **LOAD).notes == ()
    assert any(said in note for note in km.estimate(glm.replace(**changes), **LOAD).notes if "Outside" in note)


@pytest.mark.parametrize(("covers", "ends"), [(["hopper GPUs"], [0.8, 1.5]), ([], [0.64, 2.25])])
def test_both_ends_of_the_range_widen_outside_what_was_covered(llama, covers, ends):
    c = ideal(bandwidth_efficiency=0.5, low=0.8, high=1.5, widening=2, covers=covers)
    served = km.estimate(llama, **LOAD, calibration=c)
    assert [end.m / served.tpot.m for end in served.tpot_range] == approx(ends)


def test_ranks_that_share_experts_feel_each_others_prefills(glm, llama):
    def felt(d):
        undisturbed = km.load_calibration().replace(prefill_interference=0)
        return len({km.estimate(d, **LOAD, concurrency=8, calibration=c).tpot for c in (None, undisturbed)}) > 1

    assert (felt(glm.replace(dp=8)), felt(llama.replace(dp=8))) == (True, False)
    assert np.all(
        np.diff(km.estimate(llama.replace(dp=8), **LOAD, concurrency=np.arange(1, 40)).throughput.magnitude) > 0
    )


def test_offload_is_charged_for_all_requests_in_a_pipeline(glm):
    tier = km.load_tier("host-pcie5").replace(capacity="16 TB")

    def tpot(miss_rate):
        d = glm.replace(pp=4, dp=4, kv_placement=km.HiSparse(tier, miss_rate=miss_rate))
        return km.estimate(d, input_tokens="128K", output_tokens=8000, concurrency=512).tpot

    assert tpot(1) > tpot(0)


def test_an_estimate_names_the_figures_that_are_assumed(glm):
    assert any("network_bandwidth" in note for note in km.estimate(glm.replace(dp=16), **LOAD).notes)


def test_a_run_that_the_fit_cannot_reach_is_reported(llama):
    assert "factor of two" in km.calibrate([{"deployment": llama, **LOAD, "tpot": "6 s"}]).notes[0]


def test_calibration_recovers_known_constants_and_loads_back(tmp_path):
    truth = km.load_calibration().replace(bandwidth_efficiency=0.6, layer_time="25 us")
    runs = [
        {"deployment": km.Deployment(model, "h200"), "input_tokens": tokens, "output_tokens": 100}
        for model in ("llama-3.2-1b", "llama-3.1-8b", "qwen3-32b")
        for tokens in range(1000, 120_000, 10_000)
    ]
    fitted = km.calibrate(run | {"tpot": km.estimate(**run, calibration=truth).tpot} for run in runs)
    assert (fitted.bandwidth_efficiency, fitted.layer_time.magnitude) == approx((0.6, 25e-6), rel=0.15)
    assert fitted.link_efficiency == truth.link_efficiency  # no run had a link
    fitted.save(tmp_path / "mine.yaml")
    assert km.load_calibration(tmp_path / "mine.yaml") == fitted


def test_one_odd_run_moves_the_constants_little(llama):
    fitted, usual = km.calibrate([{"deployment": llama, **LOAD, "tpot": "1 ms"}]), km.load_calibration()
    assert 0.75 < fitted.bandwidth_efficiency <= 1
    assert fitted.layer_time > usual.layer_time / 5
    assert "faster than the floor" in fitted.notes[0]


def test_calibration_carries_over_to_a_larger_model():
    data, names = measurements("h200"), ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    small, large = [], []
    for row in (row for row in data["steps"] if (row["phase"], row["batch"]) == ("decode", 1)):
        d = km.Deployment(km.transformer(**dict(zip(names, data["shapes"][row["model"]], strict=True))), "h200")
        run = {"deployment": d, "input_tokens": row["context"], "output_tokens": 1}
        (large if row["model"] == "qwen2.5-32b" else small).append((run, row["us"]))
    fitted = km.calibrate([run | {"tpot": f"{us} us"} for run, us in small])
    for run, us in large:
        assert km.estimate(**run, calibration=fitted).tpot.to("us").magnitude == approx(us, rel=0.06)


def test_a_pairs_run_is_fitted_at_the_batch_that_was_decoding(llama):
    truth, pair = km.load_calibration().replace(request_time="60 us"), km.Disaggregated(llama, llama)
    runs = []
    for concurrency in range(20, 420, 10):  # most of these wait for prefill
        run = {"deployment": pair, **LOAD, "concurrency": concurrency}
        served = km.estimate(**run, calibration=truth)
        runs.append(run | {"tpot": served.tpot, "ttft": served.ttft_loaded})
    fitted = km.calibrate(runs)
    assert km.estimate(**run, calibration=fitted).tpot.m == approx(served.tpot.m, rel=0.05)


def test_weights_and_notes_of_runs(llama):
    fast, slow = ({"deployment": llama, **LOAD, "tpot": tpot} for tpot in ("6 ms", "9 ms"))
    fitted = km.calibrate([fast | {"weight": 100, "notes": "Warm."}, slow | {"weight": 0, "notes": ["Warm.", "Cold."]}])
    assert km.estimate(llama, **LOAD, calibration=fitted).tpot.m == approx(0.006, rel=0.01)
    assert fitted.notes == ("Warm.", "Cold.")


def test_a_ttft_under_load_fits_the_wait(llama):
    run = {"deployment": llama, **LOAD, "concurrency": 16}
    fitted = km.calibrate([run | {"ttft": "400 ms", "weight": 100}])
    assert km.estimate(**run, calibration=fitted).ttft_loaded.m == approx(0.4, rel=0.05)


def test_a_calibration_with_a_scheduler_migrates_exactly(llama):
    stored = yaml.safe_load((ROOT / "hardware" / "calibration" / "2026-12-25.yaml").read_text())
    opened = km.load_calibration("2026-12-25")
    assert stored.keys() - opened.to_dict().keys() == {"schema", "scheduler", "merged_dispatch", "expert_efficiency"}
    assert all(getattr(opened, name) == value for name, value in stored.items() if isinstance(value, float))
    assert not any("again" in note for note in km.estimate(llama, **LOAD, calibration=opened).notes)


def test_one_without_loses_no_figure_and_says_to_refit(llama, tmp_path):
    (tmp_path / "mine.yaml").write_text("schema: 1\nbase: 2026-12\nlayer_time: 70 us\nlink_efficiency: 0.31\n")
    old, mine = map(km.load_calibration, (ROOT / "tests/stored/schema-1/calibration.yaml", tmp_path / "mine.yaml"))
    assert (old.bandwidth_efficiency, mine.bandwidth_efficiency, mine.layer_time.m) == (0.832, 0.832, approx(70e-6))
    assert old.link_efficiency == mine.link_efficiency == km.load_calibration().link_efficiency
    for figure in "expert_efficiency 0.091", "link_efficiency 0.262", "prefill_interference 0.596", "high 1.32":
        assert figure in old.notes[-1]
    assert "link_efficiency 0.31" in mine.notes[-1]
    assert old.notes[-1] in km.estimate(llama, **LOAD, calibration=old).notes

    mine.save(tmp_path / "mine.yaml")
    again = km.load_calibration(tmp_path / "mine.yaml")
    assert (again, again.notes) == (mine, mine.notes)
    assert not km.calibrate([{"deployment": llama, **LOAD, "tpot": "7 ms"}], start=old).notes


def test_a_gpu_that_the_fit_misses_is_not_covered(llama):
    run = {"deployment": llama.replace(hardware="mi300x"), **LOAD}
    covers = [km.calibrate([run | {"tpot": tpot}]).covers for tpot in ("6 ms", "6 s")]
    assert ["cdna3 GPUs" in names for names in covers] == [True, False]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tpot": 5}, "run 1: tpot"),
        ({"itl": "5 ms"}, "'itl'"),
        ({}, "tpot or ttft"),
        ({"tpot": "5 ms", "weight": -1}, "weight"),
        ({"tpot": "5 ms", "notes": 3}, "notes"),
    ],
)
def test_a_bad_run_is_refused(llama, change, said):
    with pytest.raises(km.KvmathError, match=said):
        km.calibrate([{"deployment": llama, **LOAD} | change])


@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("output_tokens", [1, 2])
def test_a_second_client_does_not_lower_the_throughput_of_short_replies(model, output_tokens):
    served = km.estimate(
        km.Deployment(model, "h100"), input_tokens=200, output_tokens=output_tokens, concurrency=[1, 2]
    )
    one, two = served.throughput.magnitude
    assert two >= 0.95 * one
