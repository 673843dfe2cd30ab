"""The terms for other stacks, the anchor, ranges, and the order of plans."""

import json

import numpy as np
import pytest

import kvmath as km

LLAMA = km.Deployment("llama-3.1-8b", "h100")
LOAD = {"input_tokens": 1000, "output_tokens": 200}
TRAFFIC = km.Traffic(rate="5 /s", **LOAD)


@pytest.mark.parametrize(
    ("constant", "slowed", "untouched"),
    [
        ("cdna3_slowdown", LLAMA.replace(hardware="mi300x"), LLAMA.replace(hardware="mi355x")),
        ("pcie_latency", LLAMA.replace(hardware="l40s", tp=4), LLAMA.replace(hardware="l40s", tp=2)),
        ("pcie_slowdown", LLAMA.replace(hardware="l40s", tp=4), LLAMA.replace(tp=4)),
        ("dequantize_compute", LLAMA.replace(weight_dtype="int4"), LLAMA),
        ("pipeline_stall", LLAMA.replace(pp=2), LLAMA.replace(tp=2)),
    ],
)
def test_a_term_slows_only_the_servers_that_it_names(constant, slowed, untouched):
    def ratio(server):
        both = (km.load_calibration().replace(**{constant: factor}) for factor in (2, 1))
        slow, fast = (km.estimate(server, **LOAD, concurrency=32, calibration=c).tpot.m for c in both)
        return slow / fast

    assert ratio(slowed) > 1.001
    assert ratio(untouched) == 1


@pytest.mark.parametrize(("gpus", "batch"), [(8, 1), (4, 4), (8, 16), (2, 8), (8, 512)])
def test_ep_waits_for_the_gpu_with_most_experts_as_random_routing_does(gpus, batch):
    """Qwen3-235B has 128 experts, and a token picks 8."""
    picks = np.random.default_rng(0).random((300, batch, 128)).argsort(axis=2)[..., :8].reshape(300, -1)
    on_each = np.array([np.bincount(np.unique(step) % gpus, minlength=gpus) for step in picks])
    server = km.Deployment("qwen3-235b-a22b", "b300", tp=gpus, ep=True)
    plain = km.load_calibration().replace(bandwidth_efficiency=1, expert_padding=0, prefill_interference=0)
    full, none = (
        km.estimate(server, **LOAD, concurrency=batch, calibration=plain.replace(expert_imbalance=share)).tpot.m
        for share in (1, 0)
    )
    experts = km.decode(server, context=1100, batch=batch).ops["experts"].floor.m
    assert 1 + (full - none) / experts == pytest.approx(on_each.max(axis=1).mean() / on_each.mean(), rel=0.08)


def test_an_indexers_scores_pass_through_hbm():
    """21 layers score 2,048 queries against about 101,024 keys, and each score is 4 bytes, written and then read."""
    server = km.Deployment("glm-5.3", "b300", tp=8, kv_dtype="fp8")
    first = km.estimate(server, input_tokens=102_048, output_tokens=1, prefix_hit=100_000.5 / 102_048).ttft
    line = next(line for line in str(first.explain()).splitlines() if line.strip().startswith("top_k ="))
    seconds = 21 * 2048 * 101_024 * 8 / server.hardware.bandwidth.m / km.load_calibration().bandwidth_efficiency
    assert km.Quantity(line.rpartition("= ")[2]).m == pytest.approx(1000 * seconds, rel=0.001)


def test_a_short_benchmark_has_more_of_its_wait_before_the_first_token():
    """With one request each, the mean client waits for about half of the 32 prompts."""
    load = {"input_tokens": "8K", "output_tokens": 200, "concurrency": 32}
    usual, ten_each, one_each = (km.estimate(LLAMA, **load, requests=n) for n in (None, 320, 32))
    assert (ten_each.tpot, ten_each.ttft_loaded) == (usual.tpot, usual.ttft_loaded)
    assert one_each.ttft_loaded.m == pytest.approx(32 / 2 * usual.ttft.m, rel=0.15)
    assert one_each.tpot < usual.tpot
    assert one_each.throughput.m == pytest.approx(usual.throughput.m)
    pair = km.Disaggregated(LLAMA, LLAMA)
    assert km.estimate(pair, **load, requests=32).ttft_loaded > km.estimate(pair, **load).ttft_loaded
    with pytest.raises(km.KvmathError, match="at least the concurrency"):
        km.estimate(LLAMA, **load, requests=[64, 31])


@pytest.mark.parametrize("paired", [False, True])
def test_a_short_benchmark_waits_less_for_a_slot_but_serves_no_more(paired):
    """Of eight waves of eight, the mean one waits for three and a half."""
    server = LLAMA.replace(max_num_seqs=8)
    servers = km.Disaggregated(LLAMA, server) if paired else server
    usual, short = (km.estimate(servers, **LOAD, concurrency=64, requests=n) for n in (None, 64))
    assert short.throughput.m == pytest.approx(usual.throughput.m)
    assert short.ttft_loaded.m == pytest.approx(3.5 * 8 * 200 / short.throughput.m, rel=0.2)


@pytest.mark.parametrize("times", [{"tpot": "15 ms"}, {"tpot": "15 ms", "ttft": "5 s"}])
def test_a_pairs_run_is_reproduced(times):
    run = {"deployment": km.Disaggregated(LLAMA, LLAMA), "input_tokens": 2000, "output_tokens": 200, "concurrency": 64}
    assert km.estimate(**run, calibration=km.calibrate([run | times])).tpot.m == pytest.approx(0.015, rel=0.02)


def test_a_short_benchmark_anchors_as_a_long_one_would(tmp_path):
    load = {"input_tokens": 8000, "output_tokens": 200, "concurrency": 32}
    short = km.estimate(LLAMA, **load, requests=32).tpot.to("ms").m
    (path := tmp_path / "runs.csv").write_text(f"{','.join(load)},Requests,tpot_ms\n8000,200,32,32,{short}\n")
    mine = km.calibrate(km.load_runs(path, LLAMA))
    assert km.estimate(LLAMA, **load, calibration=mine).tpot.m == pytest.approx(km.estimate(LLAMA, **load).tpot.m, 0.01)


@pytest.mark.parametrize("servers", [LLAMA, km.Disaggregated(LLAMA, LLAMA)])
def test_a_client_waits_while_its_whole_prompt_is_tokenised(servers):
    load = {"input_tokens": 100_000, "output_tokens": 2, "prefix_hit": 0.99}

    def added(call, field):
        slow, free = (call(km.load_calibration().replace(tokenising=time)) for time in ("3 us", "0 s"))
        return (getattr(slow, field) - getattr(free, field)).m

    def estimated(c):
        return km.estimate(servers, **load, calibration=c)

    assert added(estimated, "ttft") == pytest.approx(0.003)
    assert added(estimated, "ttft_loaded") == pytest.approx(0.3)
    assert any("tokenised" in note for note in estimated(None).notes)
    trickle = km.Traffic(rate="1 /h", **load)
    assert added(lambda c: km.forecast(servers, trickle, calibration=c), "ttft") == pytest.approx(0.3)
    assert added(lambda c: km.replay(servers, trickle, requests=20, calibration=c), "ttft") == pytest.approx(0.3)


def test_eager_mode_waits_for_the_cpu():
    """32 layers of 0.375 ms. A large model's GPU is the slower, and hides the launches."""
    assert km.estimate(LLAMA.replace(enforce_eager=True), **LOAD).tpot.m == pytest.approx(0.012, rel=0.02)
    large = km.Deployment("llama-3.1-70b", "a100-80gb", tp=2)
    assert km.estimate(large.replace(enforce_eager=True), **LOAD).tpot.m == pytest.approx(
        km.estimate(large, **LOAD).tpot.m
    )


def test_eager_mode_launches_layers_with_experts_at_their_own_cost():
    """Mixtral's 32 layers have a router besides a plain layer's seven matrices."""
    server = km.Deployment("mixtral-8x7b", "b200", enforce_eager=True)
    slow_cpu = km.load_calibration().replace(launch_time="2 ms")
    assert km.estimate(server, **LOAD, calibration=slow_cpu).tpot.m == pytest.approx(32 * 8 / 7 * 0.002, rel=0.01)


def test_an_moes_ttft_has_no_cliff():
    server = km.Deployment("deepseek-v3", "h200", tp=8)
    times = km.estimate(server, input_tokens=range(8, 200), output_tokens=1).ttft.m
    assert (times[1:] / times[:-1]).max() < 1.15


def test_one_run_is_reproduced_and_carries_through_a_file(tmp_path):
    run = {"deployment": LLAMA, **LOAD, "concurrency": 8, "engine": "sglang"}
    slow = 1.8 * km.estimate(**run).tpot
    km.calibrate([run | {"tpot": slow}]).save(path := tmp_path / "mine.yaml")
    assert km.estimate(**run, calibration=path).tpot.m == pytest.approx(slow.m, rel=0.01)
    assert km.forecast(LLAMA, TRAFFIC, calibration=path).tpot > 1.6 * km.forecast(LLAMA, TRAFFIC).tpot
    (line,) = km.load_calibration(path).compared
    assert all(word in line for word in ("TPOT", "measured", "estimate", "floor"))
    assert line in str(km.load_calibration(path))


def test_a_wait_is_explained_by_the_servers_settings_or_said_not_to_be():
    load = {**LOAD, "concurrency": 64}
    limited = km.estimate(LLAMA.replace(max_num_seqs=4), **load)
    times = {"tpot": limited.tpot, "ttft": limited.ttft_loaded}
    assert "cannot explain" in km.calibrate([{"deployment": LLAMA, **load, **times}]).notes[0]
    assert not km.calibrate([{"deployment": LLAMA.replace(max_num_seqs=4), **load, **times}]).notes


def test_a_table_gives_a_runs_engine_and_settings(tmp_path):
    (path := tmp_path / "runs.csv").write_text(
        "input_tokens,output_tokens,concurrency,tpot_ms,engine,max_num_seqs\n1000,200,8,9,sglang,4\n"
    )
    (run,) = km.load_runs(path, LLAMA)
    assert (run["engine"], run["deployment"].max_num_seqs) == ("sglang", 4)


def test_a_result_is_taken_at_the_requests_that_were_in_flight(tmp_path):
    """1,000 requests of 2.04 s in 500 s are four at a time."""
    result = {"num_prompts": 1000, "completed": 1000, "max_concurrency": 256, "duration": 500}
    result |= {"total_input_tokens": 10**6, "total_output_tokens": 200_000, "mean_ttft_ms": 50, "mean_tpot_ms": 10}
    (path := tmp_path / "result.json").write_text(json.dumps(result))
    assert km.load_runs(path, LLAMA)[0]["concurrency"] == 4


def test_the_range_is_wider_where_little_was_measured():
    usual, rare = (km.estimate(LLAMA.replace(hardware=gpu), **LOAD) for gpu in ("h100", "mi355x"))
    assert rare.tpot_high / rare.tpot > 1.1 * usual.tpot_high / usual.tpot


def test_a_forecast_lies_between_its_ends():
    served = km.forecast(LLAMA, TRAFFIC)
    fast, slow = served.ends
    assert fast.tpot < served.tpot < slow.tpot
    assert (served.max_rate / slow.max_rate).m == pytest.approx(km.load_calibration().high, rel=0.05)


def test_a_fleet_says_what_it_takes_if_it_is_slow():
    load = TRAFFIC.replace(rate="150 /s")
    best = km.fleet("llama-3.1-8b", {"h100": 2}, load, ttft="1 s", tpot="50 ms", exclude=["disaggregated"])[0]
    assert best.gpus < best.gpus_high <= 2 * best.gpus
    assert best.power.m == 700 * best.gpus


def test_a_plan_gives_different_answers_with_even_experts():
    options = km.plan("deepseek-v3", "h200", gpus=16, input_tokens="4K", output_tokens="1K", tpot="50 ms")[:5]
    assert len({(o.decode.tp, o.decode.dp, o.decode.pp, o.decode.dcp, o.decode.ep) for o in options}) >= 3
    assert options[0].prefill.pp == options[0].decode.pp == 1
    sides = [side for o in options for side in (o.prefill, o.decode) if side.ep]
    assert {256 % (side.gpus // side.replicas // side.pp) for side in sides} == {0}


@pytest.mark.parametrize("engine", ["vllm 0.30", "vllm"])
def test_a_plan_for_gb10_keeps_to_the_memory_that_is_free(engine):
    """About 102 GiB of 121.7 are."""
    best = km.plan("llama-3.1-8b", "gb10", gpus=1, **LOAD, engine=engine)[0]
    assert "--gpu-memory-utilization 0.83" in best.commands[0]
    assert not any("tight" in note or "{" in note for note in best.notes)


def test_a_plan_assumes_less_of_ngrams_than_of_a_drafter():
    lookup = km.plan("llama-3.1-70b", "h200", gpus=2, **LOAD, draft_tokens=2)
    drafted = km.plan("llama-3.1-70b", "h200", gpus=2, **LOAD, draft_tokens=2, draft_model="llama-3.1-8b")
    assert "ngram" in lookup[0].commands[0]
    assert "ngram" not in drafted[0].commands[0]
    assert [plan.to_rows()[0]["acceptance_length"] for plan in (lookup, drafted)] == pytest.approx([1.39, 2.19])
