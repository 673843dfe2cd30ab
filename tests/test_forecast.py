"""Forecasts and replays, against queueing theory, measured servers and each other."""

import json
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from support import ideal

import kvmath as km
from kvmath.cli.main import main
from kvmath.serving import histogram
from kvmath.serving.queues import erlang_c, queue_wait
from kvmath.serving.sessions import hit_chance
from kvmath.serving.trace import Trace

LLAMA = km.Deployment("llama-3.1-8b", "h100")
LARGE = km.Deployment("llama-3.1-70b", "h100", tp=4)
QWEN = km.Deployment("qwen3-8b", "h100", kv_cache_memory="50 GiB")  # 11 contexts of 32K
GLM = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", kv_cache_memory="15 GiB")
PROMPTS, ANSWERS = km.Lognormal(median=1500, p90=4000), km.Lognormal(median=250, p90=600)


def traffic(rate=1, input_tokens=PROMPTS, output_tokens=ANSWERS, **options):
    return km.Traffic(rate=f"{rate:.9f} /s", input_tokens=input_tokens, output_tokens=output_tokens, **options)


def loaded(servers, utilization, load=None, **options):
    load = load or traffic()
    return load.replace(rate=utilization * km.forecast(servers, load, **options).max_rate)


def agents(count, **changes):
    turn = {"context": "32K", "new_tokens": 500, "output_tokens": 200, "pause": "30 s"}
    return km.Sessions(count=count, **turn | changes)


def trace(arrivals, prompt, output):
    ones = np.ones(len(arrivals), np.int64)
    return Trace("made up", np.array(arrivals, float), prompt * ones, output * ones)


def seconds(time):
    return time.to("s").magnitude


def test_erlang_c_against_its_table():
    # 3^4 / 4! / (1 - 3/4) = 13.5, over 1 + 3 + 4.5 + 4.5 + 13.5.
    assert [erlang_c(1, 0.7), erlang_c(4, 0.75)] == pytest.approx([0.7, 13.5 / 26.5])


def test_the_wait_is_that_of_md1_and_mm1():
    assert queue_wait(0.8, np.array([2.0]), np.ones(1), 1) == pytest.approx(4)
    assert queue_wait(0.8, np.array([0, 4.0]), np.full(2, 0.5), 1) == pytest.approx(8)  # as variable as exponential
    assert queue_wait(0.8, np.array([2.0]), np.ones(1), 0) == 0
    # Gaps that are the sum of four exponentials: Kingman's 1.0, cut by exp(-2 x 0.2 x 0.75^2 / (3 x 0.8 x 0.25)).
    assert queue_wait(0.8, np.array([2.0]), np.ones(1), 0.25) == pytest.approx(np.exp(-0.375))


@pytest.mark.parametrize("arrivals", ["poisson", "bursty"])
def test_one_slot_is_an_md1_queue(arrivals):
    """At 80% busy, the wait is 0.8 / (2 x 0.2) services. Bursts are taken as Poisson arrivals, not as even ones."""
    light = traffic(1e-6, 100, 1000, arrivals=arrivals)
    idle = km.forecast(LLAMA, light, max_num_seqs=1)
    busy = km.forecast(LLAMA, loaded(LLAMA, 0.8, light, max_num_seqs=1), max_num_seqs=1)
    assert seconds(busy.ttft - idle.ttft) == pytest.approx(2 * 1000 * seconds(idle.tpot), rel=0.02)


def test_a_request_keeps_its_slot_for_every_chunk_of_its_prompt():
    """One slot serves a request in 16 steps of prefill and 16 of decoding."""
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 64}
    served = km.forecast(LLAMA, traffic(0.1, 1000, 17), **limits, calibration=ideal())
    assert 1 / served.max_rate.magnitude == pytest.approx(32 * 15.1e9 / 3.35e12, rel=0.03)  # each reads the weights


def test_a_long_answer_weighs_more_in_the_mean_context():
    """On an idle server, each token reads the weights and the KV of its prompt and of half its answer."""
    outputs = np.array([2000, 98_000])
    read = outputs @ (15.01e9 + (100 + outputs / 2) * 131_072)
    served = km.forecast(LLAMA, traffic(1e-7, 100, outputs.tolist()), calibration=ideal())
    assert served.user_speed.magnitude == pytest.approx(outputs.sum() / (read / 3.35e12), rel=0.02)


def test_drafts_spend_the_token_budget():
    """A request puts 200 tokens of prompt through the steps, and as many again to verify 50 sets of drafts."""
    drafting, load = LLAMA.replace(draft_tokens=3), traffic(1000, 200, 101)
    options = {"acceptance_length": 2, "max_num_batched_tokens": 32}
    played = km.replay(drafting, load, requests=500, **options).throughput.magnitude
    assert km.forecast(drafting, load, **options).throughput.magnitude == pytest.approx(played, rel=0.05)


def test_classes_keep_a_distribution():
    classes = histogram.of_lengths(PROMPTS)
    assert histogram.mean(classes) == pytest.approx(PROMPTS.mean)
    assert [histogram.percentile(classes, p) for p in (50, 90)] == pytest.approx([1500, 4000], rel=0.005)


@pytest.mark.parametrize(("sessions", "paused"), [(20, 1), (20, 0.7), (12, 0.5), (9, 0.8)])
def test_the_hit_chance_is_that_of_a_real_lru_cache(sessions, paused):
    """A context is refreshed as its turn starts, and found if fewer than ten others have been since."""
    gaps = 1 - paused + paused * np.random.default_rng(0).lognormal(-0.69, 1.18, (sessions, 400))
    turns = (np.argsort(np.cumsum(gaps, 1), axis=None) // 400)[: 300 * sessions]
    order, hits = [], 0
    for session in turns.tolist():
        hits += session in order[:10]
        order = [session, *(other for other in order if other != session)]
    assert hit_chance(sessions, 10, 0, paused) == pytest.approx(hits / len(turns), abs=0.06)


@pytest.mark.parametrize(
    "servers",
    [LLAMA, LARGE.replace(tp=2, pp=2), GLM, km.Disaggregated(LARGE, LARGE)],
    ids=["one GPU", "PP", "DP and EP", "pair"],
)
@pytest.mark.parametrize("prompt", [300, 20_000])
def test_an_idle_server_is_an_estimate(servers, prompt):
    lengths = {"input_tokens": prompt, "output_tokens": 100}
    load, alone = traffic(1e-5, **lengths), km.estimate(servers, **lengths)
    for idle in km.forecast(servers, load), km.replay(servers, load, requests=5):
        # The table of steps gives every lock-step rank a request, and so touches more experts than one request does.
        assert seconds(idle.tpot) == pytest.approx(seconds(alone.tpot), rel=0.3 if servers is GLM else 0.02)
        # A decode worker takes a step to give the first token.
        step = seconds(alone.tpot) if isinstance(servers, km.Disaggregated) else 0
        assert seconds(idle.ttft) == pytest.approx(seconds(alone.ttft) + step, rel=0.06)


CASES = {
    "one server": (LARGE, traffic(), {}),
    "replicas": (LLAMA.replace(dp=4), traffic(output_tokens=300), {}),
    "even arrivals": (LLAMA, traffic(input_tokens=500, output_tokens=200, arrivals="even"), {}),
    "few sequences": (LLAMA, traffic(prefix_hit=0.5), {"max_num_seqs": 48, "engine": "vllm 0.11"}),
    "speculation": (km.Deployment("qwen3-30b-a3b", "h200", draft_tokens=2), traffic(), {"acceptance_length": 2}),
    "lock-step": (GLM, traffic(), {}),
    "pair": (km.Disaggregated(LARGE.replace(dp=2), LARGE), traffic(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_formulas_agree_with_a_replay(case):
    servers, load, options = CASES[case]
    load = loaded(servers, 0.6, load, **options)
    formulas = km.forecast(servers, load, **options)
    events = km.replay(servers, load, requests=5000, router="round-robin", **options)
    for name in "tpot", "throughput", "user_speed":
        assert getattr(formulas, name).magnitude == pytest.approx(getattr(events, name).magnitude, rel=0.08), name
    assert formulas.running == pytest.approx(events.running, rel=0.1)
    assert seconds(formulas.ttft) == pytest.approx(seconds(events.ttft), rel=0.15)
    assert seconds(formulas.ttft_at(95)) == pytest.approx(seconds(events.ttft_at(95)), rel=0.2)
    assert seconds(formulas.tpot_at(95)) == pytest.approx(seconds(events.tpot_at(95)), rel=0.12)


@pytest.mark.parametrize("case", CASES)
def test_an_overloaded_replay_runs_at_the_highest_rate(case):
    servers, load, options = CASES[case]
    load = loaded(servers, 3, load, **options)
    formulas, events = km.forecast(servers, load, **options), km.replay(servers, load, requests=8000, **options)
    assert (formulas.status, formulas.ttft, formulas.tpot_at(50), formulas.user_speed) == ("overloaded", *[None] * 3)
    assert events.throughput.magnitude == pytest.approx(formulas.throughput.magnitude, rel=0.12)
    assert any("grows" in note for note in events.notes)


def test_a_replay_by_hand():
    """One slot serves three requests that come at once, one after another."""
    lone = km.replay(LLAMA, trace([0], 1000, 50))
    three = km.replay(LLAMA, trace([0, 0, 0], 1000, 50), max_num_seqs=1)
    c = km.load_calibration()
    service = seconds(lone.ttft - c.first_token_time - 1000 * c.tokenising + 49 * lone.tpot)
    assert seconds(three.ttft) == pytest.approx(seconds(lone.ttft) + service, rel=1e-3)
    assert three.throughput.magnitude == pytest.approx(50 / service, rel=1e-3)


def test_each_request_decodes_at_its_own_mean_context():
    """Each is alone, and half way through its answer has the prompt and 10,000 tokens more."""
    prompts = np.array([1000, 60_000])
    load = Trace("made up", np.array([0, 3600.0]), prompts, np.full(2, 20_000))
    played, steps = km.replay(LLAMA, load, calibration=ideal()), km.decode(LLAMA, context=prompts + 10_000).serial
    assert [seconds(played.tpot_at(p)) for p in (1, 99)] == pytest.approx(seconds(steps), rel=0.01)


def test_a_replay_is_seeded():
    first, again, other = (km.replay(LLAMA, traffic(5), requests=300, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_bursts_are_named_and_replayed():
    bursts = trace(np.repeat(np.arange(0, 600, 60), 100), 2000, 50)
    smooth = km.forecast(LLAMA, bursts)
    assert any("burst" in note and "replay" in note for note in smooth.notes)
    # The last of a burst waits for all the others' prefills.
    prefill = 1 / km.forecast(LLAMA, traffic(1, 2000, 1)).max_rate
    assert 0.9 * 95 * prefill < km.replay(LLAMA, bursts).ttft_at(95) < 1.3 * 95 * prefill
    assert smooth.ttft_at(95) < 4 * prefill


@pytest.mark.parametrize(
    ("limit", "servers", "load", "options"),
    [
        ("prefill", LLAMA, traffic(1, 8000, 20), {}),
        ("decode", LLAMA, traffic(1, 100, 500), {}),
        ("kv_cache", LLAMA.replace(kv_cache_memory="3 GiB"), traffic(1, 1000, 1000), {}),
        ("max_num_seqs", LLAMA, traffic(1, 1000, 1000), {"max_num_seqs": 8}),
        ("prefix_cache", QWEN, agents(60), {}),
        ("transfer", QWEN, agents(60), {"tier": km.Tier(capacity="1 TB", bandwidth_per_gpu="2 GB/s")}),
        ("transfer", km.Disaggregated(*[LLAMA.replace(dp=8)] * 2), traffic(1, 30_000, 2, prefix_hit=0.999), {}),
    ],
)
def test_what_binds(limit, servers, load, options):
    assert km.forecast(servers, load, **options).limit == limit


@pytest.mark.parametrize("utilization", [0.5, 1.08])
def test_what_is_served_obeys_littles_law(utilization):
    """Beyond the highest rate, the rest only queue."""
    served = km.forecast(LLAMA, loaded(LLAMA, utilization, traffic(1, 900, 100)))
    rate = min(utilization, 1) * served.max_rate.magnitude
    assert [served.throughput.magnitude, served.total_throughput.magnitude] == pytest.approx([100 * rate, 1000 * rate])
    assert served.running == pytest.approx(rate * 99 * seconds(served.tpot))


def test_the_status_follows_the_utilization():
    shares = 0.84, 0.86, 1.09, 1.11
    found = [km.forecast(LLAMA, loaded(LLAMA, share)) for share in shares]
    assert [served.status for served in found] == ["steady", "marginal", "marginal", "overloaded"]
    assert [served.utilization for served in found] == pytest.approx(shares)


# Llama 3.1 8B on an H100 under vLLM: rate, TPOT (ms), mean TTFT (ms). No constant is fitted to them.
# From llm-inferno/model-trainer@047f0ae0b9, experiments/exp1/data/sweep-i1024-o256.json: even gaps, uniform lengths.
EVEN = [(2.956, 7.59, 40.0), (7.709, 9.66, 41.2), (12.461, 12.91, 44.7), (17.213, 20.43, 52.8)]
# From kubernetes-sigs/inference-perf@7de5ef2ed6, demos/kubecon-na-2025/vllm: Poisson; it queued at 122.59 /s.
POISSON = [(31.4, 8.21, 29.8), (61.79, 10.23, 34.9), (92.19, 15.41, 50.5)]


def test_measured_servers():
    uniform = {"input_tokens": range(512, 1537), "output_tokens": range(128, 385), "arrivals": "even"}
    errors = []
    for runs, lengths, seqs in (EVEN, uniform, 256), (POISSON, {"input_tokens": 204, "output_tokens": 62}, 128):
        for rate, *times in runs:
            served = km.forecast(LLAMA, traffic(rate, **lengths), engine="vllm 0.11", max_num_seqs=seqs)
            errors.append(abs(1e3 * np.array([seconds(served.tpot), seconds(served.ttft)]) / times - 1))
    assert (np.median(errors, axis=0) < [0.12, 0.18]).all()
    assert (np.max(errors, axis=0) < [0.3, 0.45]).all()
    assert km.forecast(LLAMA, traffic(122.59, 204, 62), engine="vllm 0.11", max_num_seqs=128).status != "steady"


def test_sessions_obey_littles_law():
    for count in 1, 12, 80, 5000:
        served = km.forecast(QWEN, agents(count))
        rate, response = served.throughput.magnitude / 200, 200 / served.user_speed.magnitude
        assert rate * (30 + response) == pytest.approx(count, rel=2e-3)
        assert seconds(served.ttft + 199 * served.tpot) == pytest.approx(response, rel=2e-3)


def test_sessions_with_no_pause_are_a_closed_loop():
    closed = km.estimate(LLAMA, input_tokens=2000, output_tokens=300, concurrency=32)
    served = km.forecast(LLAMA, km.Sessions(count=32, context=0, new_tokens=2000, output_tokens=300, pause="0 s"))
    assert served.throughput.magnitude == pytest.approx(closed.throughput.magnitude, rel=0.05)


def test_the_cliff_is_where_the_contexts_fill_the_cache_and_a_tier_moves_it():
    # 50 GiB / (33,468 tokens x 147,456 B) is 10.9 contexts, and 200 GB is 40.5.
    tier = km.load_tier("host-pcie5").replace(capacity="200 GB")
    for options, fits, spills in ({}, 9, 30), ({"tier": tier}, 35, 70):
        warm, cold = (km.forecast(QWEN, agents(count), **options) for count in (fits, spills))
        assert warm.hit_rate > 0.98 > 0.1 > cold.hit_rate
        assert warm.user_speed > 5 * cold.user_speed


@pytest.mark.parametrize(("count", "gigabytes"), [(14, None), (45, 200)])
def test_four_servers_with_four_times_the_sessions_and_the_tier_do_as_one(count, gigabytes):
    def served(copies):
        tier = gigabytes and km.Tier(capacity=f"{copies * gigabytes} GB", bandwidth_per_gpu="10 GB/s")
        return km.forecast(QWEN.replace(dp=copies), agents(copies * count), tier=tier)

    assert 0.2 < served(1).hit_rate < 0.98
    assert served(4).hit_rate == pytest.approx(served(1).hit_rate, abs=0.01)
    assert seconds(served(4).ttft) == pytest.approx(seconds(served(1).ttft), rel=0.03)


def test_a_warm_state_that_can_tip_into_thrashing_is_named():
    tier = km.load_tier("host-pcie5").replace(capacity="400 GB")  # 81 contexts
    few, both, many = (km.forecast(QWEN, agents(count, output_tokens=20), tier=tier) for count in (85, 104, 130))
    assert [any("two steady states" in note for note in run.notes) for run in (few, both, many)] == [False, True, False]
    assert (both.status, both.hit_rate > 0.8, many.hit_rate < 0.05) == ("marginal", True, True)
    # Thrashing, each turn waits for all 104 prefills, less its pause.
    ttft = float(re.search(r"a TTFT of ([\d.]+) s", " ".join(both.notes))[1])
    assert ttft == pytest.approx(104 / many.max_rate.magnitude - 30, rel=0.1)


def test_a_restore_costs_its_time():
    tier = km.Tier(capacity="1 TB", bandwidth_per_gpu="10 GB/s")
    slow, quick = (km.forecast(QWEN, agents(150, pause="1 h"), tier=t) for t in (tier, "host-c2c"))
    floor = seconds(km.restore(QWEN, tier, tokens="32K").fetch)
    assert 0.9 * floor < seconds(slow.ttft - quick.ttft) < 1.3 * floor


def prompts_in_turn(folder, prompts):
    """A trace of these blocks of 1,024 tokens, with each request answered before the next."""
    requests = (
        {"timestamp_s": 60 * n, "input_tokens": 1024 * len(blocks), "output_tokens": 1, "hash_ids": list(blocks)}
        for n, blocks in enumerate(prompts)
    )
    (path := folder / "t.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return km.load_trace(path)


def test_only_what_the_gpus_lack_is_restored(tmp_path):
    """The pool holds 14 blocks. The last of four prompts finds its shared 8 there, and its next 4 only in the tier."""
    tails = range(10, 14), range(20, 24), range(30, 34), range(10, 15)
    load = prompts_in_turn(tmp_path, ([*range(8), *tail] for tail in tails))
    server, c = QWEN.replace(kv_cache_memory="2 GiB"), km.load_calibration().replace(bandwidth_efficiency=1)
    tiers = (km.Tier(capacity="1 TB", bandwidth_per_gpu=f"{n} GB/s") for n in (1, 2))
    slow, quick = (km.replay(server, load, tier=tier, calibration=c) for tier in tiers)
    assert 4 * seconds(slow.ttft - quick.ttft) == pytest.approx(4096 * 147_456 * (1 / 1e9 - 1 / 2e9), rel=0.01)


def test_a_prompt_is_evicted_from_its_tail(tmp_path):
    """vLLM frees a request's blocks in reverse. Of 14 blocks, a prompt of 6 leaves the first 8 of the one before."""
    load = prompts_in_turn(tmp_path, [range(12), range(20, 26), [*range(6), 30]])
    for run in km.forecast, km.replay:
        assert run(QWEN.replace(kv_cache_memory="2 GiB"), load).hit_rate == pytest.approx(6 / (12 + 6 + 7), rel=0.01)


@pytest.mark.parametrize(("ranks", "hit_rate"), [(2, 0.5), (1, 2 / 12 / 2)])
def test_the_ranks_caches_add_up(tmp_path, ranks, hit_rate):
    """Two prompts of 12,288 tokens come twice. A rank keeps 14,336, so one alone has only 2,048 of the older."""
    load = prompts_in_turn(tmp_path, 2 * [range(12), range(20, 32)])
    servers = QWEN.replace(dp=ranks, kv_cache_memory=f"{14_336 * 147_456} B")
    assert km.forecast(servers, load).hit_rate == pytest.approx(hit_rate, abs=0.005)


def test_a_router_follows_a_prefix_that_only_the_tier_has(tmp_path):
    """Two ranks take turns, and each holds one prompt. The sixth repeats the first, though it is the other's turn."""
    load = prompts_in_turn(tmp_path, (range(first, first + 12) for first in (0, 20, 40, 60, 80, 0)))
    played = km.replay(QWEN.replace(dp=2, kv_cache_memory="2 GiB"), load, tier="host-pcie5")
    assert played.hit_rate == pytest.approx(1 / 6, abs=0.001)


def test_a_decode_server_takes_in_kv_from_several_senders_at_once():
    """A prompt's KV is 1 GiB. Each of four GPUs sends one a second, and two GPUs that share it take in two."""
    remote = LLAMA.replace(hardware=LLAMA.hardware.replace(gpus_per_node=2, network_bandwidth="1 GiB/s"))
    pair = km.Disaggregated(remote.replace(dp=4), remote.replace(tp=2))
    c = km.load_calibration().replace(bandwidth_efficiency=1)
    played = km.replay(pair, trace([0] * 100, 8192, 2), calibration=c)
    assert played.throughput.magnitude / 2 == pytest.approx(2, rel=0.03)


def test_a_long_queue_of_sessions_has_a_short_tail():
    """Everyone waits for nearly everyone else, as in a round."""
    crowded = km.forecast(QWEN, agents(80))
    assert crowded.ttft < crowded.ttft_at(95) < 1.25 * crowded.ttft


def test_hisparse_admits_more_and_lock_step_costs_time():
    turn = agents(64, context="100K", new_tokens=3300, output_tokens=900, pause="8 s")
    pcp, offloading = GLM.replace(dp=1, pcp=8, dcp=8), GLM.replace(kv_placement=km.HiSparse("host-pcie5"))
    crowded, relieved = (km.forecast(km.Disaggregated(pcp, d), turn, tier="host-pcie5") for d in (GLM, offloading))
    assert crowded.limit == "kv_cache"
    assert crowded.running <= 16 < 40 < relieved.running  # 15 GiB holds two contexts on each of eight ranks

    moe = km.Deployment("qwen3-30b-a3b", "h200", dp=4)
    together, apart = (km.forecast(d, traffic(8, 8000, 100)) for d in (moe, moe.replace(replicas=4)))
    assert together.tpot > 1.3 * apart.tpot


def test_the_working_has_units_and_adds_up():
    served = km.forecast(LLAMA, traffic(5, 2000, 200))
    working = served.explain()
    assert "prefill_share = rank_rate × prefill = 5 /s × " in working
    assert "throughput = rate × output_tokens = 5 /s × 200 token = 1,000 token/s" in working
    assert len(served.explain("brief").splitlines()) < 14 < len(working.splitlines())
    assert "ttft_p95 = " in served.ttft_at(95).explain()
    assert "response = " in km.forecast(QWEN, agents(20)).explain()
    with pytest.raises(km.KvmathError, match="found by search"):
        served.ttft.formula("rate")


def test_results_go_into_rows_and_pickles():
    for served in km.forecast(LLAMA, traffic(5)), km.forecast(QWEN, agents(9)), km.replay(LLAMA, traffic(), requests=9):
        (row,) = served.to_rows()
        assert row["ttft_p95_s"] == served.to_dict()["ttft_p95"]["value"] == seconds(served.ttft_at("p95"))
        assert pickle.loads(pickle.dumps(served)) == served


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.forecast(LLAMA, "5 /s"), "needs Traffic"),
        (lambda: km.replay(LLAMA, traffic(), duration="1 h"), "is for Sessions"),
        (lambda: km.forecast(km.Deployment("llama-3.1-70b", "h100"), traffic()), "no room"),
        (lambda: km.forecast(LLAMA, traffic(1, "200K")), "100% of requests .* the model's limit"),
        (lambda: km.replay(LLAMA.replace(kv_cache_memory="1 GiB"), traffic()), "longer than 8,1.. tokens"),
        (lambda: km.forecast(LLAMA, traffic()).ttft_at(0.95), "95 for p95"),
        (lambda: km.forecast(LLAMA, traffic(), max_num_seqs=0), "max_num_seqs"),
        (lambda: km.replay(LLAMA, traffic(), requests=10**9), "5,000,000"),
        (lambda: km.replay(LLAMA, trace([0, 1], 9, 9), requests=3), "requests"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(km.KvmathError, match=message):
        call()


@pytest.mark.parametrize("run", [km.forecast, km.replay])
def test_an_answer_stops_at_the_context_limit(run):
    """One answer in 200 would run to ten million tokens, which would be nearly all the work."""
    wanted, possible = (traffic(0.5, 960, [100] * 199 + [longest]) for longest in (10**7, 40_000))  # of 40,960
    assert run(QWEN, wanted).running < 3 * run(QWEN, possible).running
    assert any("cut short" in note for note in run(QWEN, wanted).notes)


@pytest.mark.parametrize("run", [km.forecast, km.replay])
def test_drafts_do_not_shorten_the_one_step_of_a_second_token(run):
    drafting = LLAMA.replace(draft_tokens=3)
    served = run(drafting, traffic(0.01, 100, 2), acceptance_length=3)
    long = run(drafting, traffic(0.01, 100, 31), acceptance_length=3)
    assert served.tpot_at(1) > km.decode(LLAMA, context=100).floor
    assert seconds(served.tpot) == pytest.approx(3 * seconds(long.tpot), rel=0.02)


def test_a_few_requests_too_long_give_a_note():
    served = km.forecast(LLAMA.replace(kv_cache_memory="2 GiB"), traffic())
    assert any("would refuse them" in note for note in served.notes)


LENGTHS = st.integers(1, 20_000) | st.builds(lambda n: km.Lognormal(median=n, p90=3 * n), st.integers(1, 3000))
SERVERS = st.sampled_from([LLAMA, LLAMA.replace(dp=3, pp=2, draft_tokens=2), GLM, km.Disaggregated(GLM, GLM)])
LIMITS = st.fixed_dictionaries(
    {}, optional={"max_num_seqs": st.integers(1, 999), "max_num_batched_tokens": st.integers(999, 9999)}
)


def check_latencies(served):
    ttfts, tpots = ([seconds(at(p)) for p in (1, 50, 99.9)] for at in (served.ttft_at, served.tpot_at))
    assert 0 < ttfts[0] <= 1.001 * ttfts[1] <= 1.002 * ttfts[2] < np.inf
    assert 0 <= tpots[0] <= 1.001 * tpots[1] <= 1.002 * tpots[2] < np.inf


@settings(max_examples=10, deadline=None, derandomize=True)
@given(SERVERS, LENGTHS, LENGTHS, st.floats(1e-3, 1), st.sampled_from(["poisson", "even"]), LIMITS)
def test_more_traffic_is_no_quicker(servers, prompts, outputs, share, arrivals, limits):
    load = loaded(servers, share, traffic(1, prompts, outputs, arrivals=arrivals), **limits)
    light, heavy = (km.forecast(servers, load.replace(rate=load.rate * n), **limits) for n in (0.5, 1))
    check_latencies(heavy)
    assert light.ttft <= 1.05 * heavy.ttft
    assert light.tpot <= 1.01 * heavy.tpot


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    SERVERS,
    st.integers(1, 200) | st.integers(30_000, 10**5),
    st.integers(0, 90_000),
    st.integers(1, 9000),
    st.integers(1, 2000),
    st.integers(0, 600),
)
def test_any_sessions_have_a_steady_state(servers, count, context, new, output, pause):
    load = km.Sessions(count=count, context=context, new_tokens=new, output_tokens=output, pause=f"{pause} s")
    served = km.forecast(servers, load, tier="host-pcie5" if count % 2 else None)
    if count <= 200:
        check_latencies(served)
    assert 0 <= served.hit_rate < 1
    assert served.utilization <= 1.001


def test_the_plots_show_the_forecasts(tmp_path):
    served = km.forecast(LLAMA, traffic(5))
    rates, ttfts = km.plot.latency(served).lines[0].get_data()
    assert np.interp(5, rates, ttfts) == pytest.approx(1e3 * seconds(served.ttft_at(95)), rel=0.03)

    ax = km.plot.sessions(km.forecast(QWEN, agents(8)))
    assert "prefix_cache" in ax.texts[0].get_text()

    turns = ({"timestamp": n, "input_length": 512, "output_length": 9, "hash_ids": [n % 1000]} for n in range(2000))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, turns)))
    ax = km.plot.hit_rate(km.load_trace(tmp_path / "t.jsonl"), QWEN, "host-pcie5")  # 364,000 tokens, of 512,000
    assert [label.get_text() for label in ax.texts] == ["GPUs: 0%", "host-pcie5, 1 TB: 50%"]
    for tier, hits in (None, 0), ("host-pcie5", 0.5):
        assert km.replay(QWEN, km.load_trace(tmp_path / "t.jsonl"), tier=tier).hit_rate == pytest.approx(hits, abs=0.01)
    pyplot.close("all")


def run(capsys, line):
    with pytest.raises(SystemExit) as stop:
        main(["forecast", *line.split()])
    return stop.value.code, "".join(capsys.readouterr())


def test_the_command(capsys, tmp_path):
    code, printed = run(
        capsys, "llama-3.1-8b h100 --rate 300/min --input-tokens 1500:4000 --output-tokens 250:600 --json"
    )
    assert (code, json.loads(printed)["ttft_p95"]["value"]) == (0, seconds(km.forecast(LLAMA, traffic(5)).ttft_at(95)))

    turn = "--context 32K --new-tokens 500 --output-tokens 200 --pause 30s"
    _, printed = run(capsys, f"qwen3-8b h100 --sessions 4,80 {turn} --tier host-pcie5 --tier-size 100GB")
    assert "prefix_cache" in printed.splitlines()[3]

    (tmp_path / "t.csv").write_text("timestamp_s,input_tokens,output_tokens\n0,900,9\n1,700,20\n")
    _, printed = run(capsys, f"llama-3.1-8b h100 --prefill tp=2 --trace {tmp_path}/t.csv --replay --csv")
    assert "prefill_tp" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--rate, --sessions or --trace"),
        ("--rate 5/s --input-tokens 9", "needs --output-tokens"),
        ("--rate 5/s --input-tokens 9 --output-tokens 9 --pause 1s", "does not go with --pause"),
        ("--rate 5/s --input-tokens 9 --output-tokens 9 --seed 1", "need --replay"),
    ],
)
def test_the_command_ignores_no_flag(capsys, flags, message):
    code, printed = run(capsys, f"llama-3.1-8b h100 {flags}")
    assert (code, message in printed) == (2, True)
