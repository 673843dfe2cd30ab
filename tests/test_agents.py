"""Workloads of agents, and replays of sessions."""

import json
import pickle

import numpy as np
import pytest

import kvmath as km
from kvmath.serving.agents import conversation

QWEN = km.Deployment("qwen3-8b", "h100", kv_cache_memory="50 GiB")  # eleven contexts of 32K
CHAT = km.Sessions(count=4, context="32K", new_tokens=500, output_tokens=200, pause="30 s")
WORKLOAD = """
schema: 1
max_context: 30000
pause_cap: 10 s
new_tokens: 1000
output_tokens: 100
main: {turns: 5, first_prompt: 10000, pause: 10 s, pause_p90: 10 s}
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(WORKLOAD)
    return path


@pytest.mark.parametrize("server", [QWEN, km.Deployment("gpt-oss-120b", "h200")])
def test_a_growing_context_hits_what_earlier_turns_computed(mine, server):
    """Prompts of 10 to 14 thousand tokens, of which all but the first find the one before."""
    agents = km.load_sessions(mine, count=2)
    assert (agents.context, agents.new_tokens) == pytest.approx((46_000 / 5, 14_000 / 5), rel=0.02)
    played = km.replay(server, agents)
    assert played.hit_rate == pytest.approx(46 / 60, rel=0.02)
    assert (played.total_throughput / played.throughput).m == pytest.approx(12_100 / 100, rel=0.02)


def test_the_last_group_of_sub_agents_has_only_those_that_are_left(mine):
    sub_agents = "sub_agents: {turns: 5, first_prompt: 1000, pause: 10 s, pause_p90: 10 s}"
    mine.write_text(f"{WORKLOAD}{sub_agents}\nsub_agent_count: 3\nat_once: 2\n")
    talk = conversation(km.load_sessions(mine, count=1).workload, np.random.default_rng(0))
    assert sum(map(len, talk.groups.values())) == 3


def test_a_main_agent_waits_for_its_sub_agents(mine):
    """Five turns, and then three at once of five turns: 20 requests in the time of ten."""
    sub_agents = "sub_agents: {turns: 5, first_prompt: 1000, pause: 10 s, pause_p90: 10 s}"
    mine.write_text(f"{WORKLOAD}{sub_agents}\nsub_agent_count: 3\nat_once: 3\n")
    agents = km.load_sessions(mine, count=1)
    assert agents.in_parallel == pytest.approx(2, rel=0.03)
    for answer in km.replay, km.forecast:
        assert answer(QWEN, agents).throughput.m == pytest.approx(2 * 100 / 11, rel=0.08)


def call(time, blocks, think, output=100):
    return {"t": time, "in": 1024 * len(blocks), "out": output, "hash_ids": list(blocks), "think_time": think}


@pytest.fixture
def recorded(tmp_path):
    """A side call comes between two turns, and two sub-agents share their first two blocks."""
    helpers = [
        {"t": 25, "requests": [call(0, [20, 21, own], 0), call(9, [20, 21, own, own + 1], 5)]} for own in (30, 40)
    ]
    main = [call(0, range(8), 0), call(10, [50], 5), call(20, range(10), 5), *helpers, call(60, range(11), 5)]
    (path := tmp_path / "session.json").write_text(json.dumps({"id": "a", "block_size": 1024, "requests": main}))
    return path


def test_a_recording_plays_as_itself(recorded):
    """Its 8 requests have 44 blocks. The main agent finds 8 and 10 again, and the sub-agents 3 each, and 2 at most."""
    agents = km.load_sessions(recorded, count=1)
    assert agents.in_parallel == pytest.approx(8 / 6, abs=0.01)
    played = km.replay(QWEN, agents)
    assert 24 / 44 - 0.01 < played.hit_rate < 26 / 44 + 0.01
    assert (played.total_throughput / played.throughput).m == pytest.approx(1 + 44 * 1024 / 800, rel=0.01)
    waits = 6 * (played.ttft + 99 * played.tpot).m + 3 * 5 + 5  # the pause after an agent's last turn is its first's
    assert played.throughput.m == pytest.approx(800 / waits, rel=0.05)
    assert pickle.loads(pickle.dumps(played)).throughput == played.throughput
    assert km.replay(QWEN, km.load_trace(recorded).sessions(count=1)).throughput == played.throughput


def test_a_main_agent_waits_for_the_slower_of_two_sub_agents(tmp_path):
    """Two turns of its own, and sub-agents of one turn and of four: seven requests in the time of six."""
    subs = [{"t": 5, "requests": [call(n, [10 * turns + n], 10) for n in range(turns)]} for turns in (1, 4)]
    requests = [call(0, [0], 10), *subs, call(60, [1], 10)]
    (path := tmp_path / "session.json").write_text(json.dumps({"id": "a", "block_size": 1024, "requests": requests}))
    agents = km.load_sessions(path, count=1)
    assert agents.in_parallel == pytest.approx(7 / 6, abs=0.01)
    played = km.replay(QWEN, agents)
    assert played.throughput.m == pytest.approx(700 / 6 / (10 + (played.ttft + 99 * played.tpot).m), rel=0.02)


def test_a_recording_ends_where_the_server_cannot_take_it(recorded):
    agents = km.load_sessions(recorded, count=2)
    played = km.replay(QWEN.replace(max_model_len=10_000), agents)
    assert (played.total_throughput / played.throughput).m == pytest.approx(1 + 9 * 1024 / 200, rel=0.02)
    assert "start again" in " ".join(played.notes)
    with pytest.raises(km.KvmathError, match="every conversation starts with more"):
        km.replay(QWEN.replace(max_model_len=8000), agents)


def test_another_mean_turn_is_what_both_solvers_take(mine):
    changed = km.load_sessions(mine, count=2).replace(context=20_000)
    assert km.replay(QWEN, changed).hit_rate == pytest.approx(km.forecast(QWEN, changed).hit_rate, rel=0.01)
    assert km.load_sessions(mine, count=2).replace(count=3).workload


def test_handling_adds_to_the_wait_for_each_token_of_a_prompt():
    for answer in km.forecast, km.replay:
        plain, slow = (answer(QWEN, CHAT.replace(count=1, handling=time)).ttft.m for time in ("0 s", "10 us"))
        assert slow - plain == pytest.approx(33_268e-5, rel=0.01)


def test_a_session_sends_its_next_turn_only_after_the_whole_wait():
    """With no pause, a session has a turn in each latency, of which handling is a third of a second."""
    played = km.replay(QWEN, CHAT.replace(count=1, pause="0 s", handling="10 us"), duration="10 min")
    assert played.throughput.m == pytest.approx(200 / (played.ttft + 199 * played.tpot).m, rel=0.01)


def test_pauses_have_the_stated_mean():
    """An hour has 40 x 3,600 / 10 turns. By renewal theory, a count of n varies by the gaps' deviation / sqrt(n).

    A lognormal with a sigma of 1.18 deviates by sqrt(exp(1.18^2) - 1) = 1.74 of its mean.
    """
    played = km.replay(QWEN, km.Sessions(count=40, context=0, new_tokens=10, output_tokens=1, pause="10 s"))
    assert played.requests == pytest.approx(14_400, rel=0.045)  # three deviations


def test_servers_are_started_for_the_workloads_longest_context():
    """With vLLM's default batch, DP8 has room for some 75,000 tokens."""
    dp8 = km.Deployment("glm-5.3", "h200", dp=8, ep=True, kv_dtype="fp8", draft_tokens=3)
    notes = " ".join(km.forecast(dp8, km.load_sessions("agentx-142k", count=8)).notes)
    assert "--max-num-batched-tokens 2048" in notes
    assert "start again" not in notes


def test_prefill_keeps_a_prompt_until_decode_has_it(tmp_path):
    """With room for one prompt, prefill cannot start the second until decode has copied the first."""
    (path := tmp_path / "t.csv").write_text("timestamp_s,input_tokens,output_tokens\n" + "0,30000,2\n" * 2)
    one, two = (QWEN.replace(kv_cache_memory=f"{size} GiB") for size in (5, 9))
    copy = km.kv_transfer(two, one, tokens=30_000).floor
    roomy, tight = (km.replay(km.Disaggregated(room, two), km.load_trace(path)) for room in (two, one))
    assert copy < tight.ttft_at(99.9) - roomy.ttft_at(99.9) < 0.1 * roomy.ttft


def test_decode_copies_a_prompt_only_once_it_has_room(tmp_path):
    (path := tmp_path / "t.csv").write_text("timestamp_s,input_tokens,output_tokens\n" + "0,30000,1000\n" * 2)
    pair = km.Disaggregated(QWEN.replace(tp=8), QWEN.replace(kv_cache_memory="5 GiB"))  # across the network
    played = km.replay(pair, km.load_trace(path))
    between = played.ttft_at(99.9) - played.ttft_at(1)  # of two requests, these are nearly the ends
    copy = km.kv_transfer(pair.prefill, pair.decode, tokens=30_000).floor
    assert copy < between / 0.989 - 999 * played.tpot < 2 * copy


def test_a_fleet_of_sessions_holds_in_another_replay_and_names_its_router(mine):
    agents = km.load_sessions(mine, count=128)
    best = km.fleet("qwen3-8b", {"h100": 2}, agents, ttft="1.5 s", tpot="25 ms", exclude="tp, pp, disaggregated")[0]
    again = km.replay(best.servers, agents, duration="10 min", seed=1)
    assert again.ttft_at(95).m < 1.6
    assert again.tpot_at(95).m < 0.027
    assert best.decode.max_model_len >= 30_000
    assert "router" in " ".join(best.notes)


def test_a_long_first_prompt_is_kept_or_refused(mine):
    mine.write_text(WORKLOAD.replace("first_prompt: 10000", "first_prompt: 24000"))
    agents = km.load_sessions(mine, count=1)
    assert agents.context + agents.new_tokens == pytest.approx(26_000, rel=0.01)
    mine.write_text(WORKLOAD.replace("first_prompt: 10000", "first_prompt: 29000"))
    with pytest.raises(km.KvmathError, match="nine tenths"):
        km.load_sessions(mine, count=1)


def test_a_workload_may_never_pause_but_may_not_count_sub_agents_that_it_lacks(mine):
    mine.write_text(WORKLOAD.replace("pause: 10 s, pause_p90: 10 s", "pause: 0 s, pause_p90: 0 s"))
    assert km.load_sessions(mine, count=1).pause.m == 0
    mine.write_text(f"{WORKLOAD}sub_agent_count: 3\n")
    with pytest.raises(km.KvmathError, match="sub_agents"):
        km.load_sessions(mine, count=1)


def test_both_solvers_start_again_at_the_servers_limit(mine):
    """Prompts of 10, 11 and 12 thousand tokens fit, and then come 10 and 11 thousand more."""
    server, agents = QWEN.replace(max_model_len=13_100), km.load_sessions(mine, count=1)
    for answer in km.forecast(server, agents), km.replay(server, agents):
        assert (answer.total_throughput / answer.throughput).m == pytest.approx(1 + 54_000 / 500, rel=0.01)
        assert answer.hit_rate == pytest.approx(31 / 54, rel=0.02)


def test_rows_count_sessions_and_not_their_sub_agents(recorded):
    agents = km.load_sessions(recorded, count=3)
    assert km.forecast(QWEN, agents).to_rows()[0]["sessions"] == 3
    assert json.loads(json.dumps(agents.to_dict()))["workload"]["conversations"] == 1
    assert pickle.loads(pickle.dumps(agents)) == agents


def test_a_replay_says_what_other_seeds_give():
    rates = [km.replay(QWEN, CHAT, duration="10 min", seed=seed).throughput for seed in range(2, 7)]
    assert f"from {min(rates)} to {max(rates)}" in km.replay(QWEN, CHAT, duration="10 min", seed=2).notes[0]


@pytest.mark.parametrize(("given", "least", "most"), [(None, 30_000, 74_000), (12_000, 12_000, 12_000)])
def test_a_fleet_takes_the_shorter_of_the_workloads_context_and_the_limit(mine, given, least, most):
    """The weights leave 9 GiB of 24 at most, or 74,000 tokens, which is less than the model's own limit."""
    load = km.load_sessions(mine, count=1)
    (option,) = km.fleet("llama-3.1-8b", {"rtx-4090": 1}, load, gpus=1, max_model_len=given)
    assert least <= option.decode.max_model_len <= most


def test_answers_under_way_at_the_end_count():
    """One session that never pauses writes at its own speed, though its second answer is only half written."""
    busy = km.Sessions(count=1, context=0, new_tokens=10, output_tokens=10_000, pause="0 s")
    tpot = km.estimate(QWEN, input_tokens=10, output_tokens=10_000).tpot
    assert km.replay(QWEN, busy, duration=15_000 * tpot).throughput.m == pytest.approx(1 / tpot.m, rel=0.02)


def test_a_forecast_says_when_its_simulated_percentiles_disagree():
    crowded = km.load_sessions("agentx-142k", count=64, pause_cap="10 s")
    assert "Trust their means" in " ".join(
        str(km.forecast(km.Deployment("gpt-oss-120b", "h200", tp=2), crowded)).split()
    )
    assert "Trust" not in str(km.forecast(QWEN, CHAT))


def test_curves_are_told_apart():
    curves = [(QWEN, CHAT), (QWEN.replace(kv_dtype="fp8"), CHAT), (QWEN, CHAT.replace(pause="3 s"))]
    labels = km.plot.frontier(*(km.forecast(*curve) for curve in curves)).get_legend_handles_labels()[1]
    assert ["fp8" in label for label in labels] == [False, True, False]
    assert ["pause 3 s" in label for label in labels] == [False, False, True]


def test_the_shipped_workload_has_its_corpus_mean_turn():
    """AgentX's 142K corpus: 52,400 tokens of context, 3,240 new ones and 700 of output."""
    agents = km.load_sessions("agentx-142k", count=1)
    output = sum(agents.output_tokens) / len(agents.output_tokens)
    assert (agents.context, agents.new_tokens, output) == pytest.approx((52_400, 3240, 700), rel=0.2)
    assert km.load_sessions("agentx-142k", count=1, pause_cap="10 s").pause < agents.pause / 3


def test_a_replay_has_the_cliff_which_a_tier_removes():
    crowd = CHAT.replace(count=80)
    assert km.replay(QWEN, crowd).hit_rate < 0.3 < 0.9 < km.replay(QWEN, crowd, tier="host-pcie5").hit_rate


def test_a_replay_is_seeded():
    first, again, other = (km.replay(QWEN, CHAT, seed=seed).throughput for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("router", ["sticky", "prefix-aware", "least-loaded", "round-robin"])
def test_only_a_router_that_follows_prefixes_keeps_them(router):
    played = km.replay(QWEN.replace(dp=4), CHAT.replace(count=24), duration="20 min", router=router)
    assert (played.hit_rate > 0.8) == (router in ("sticky", "prefix-aware"))


def test_a_rate_goes_by_load_unless_a_router_is_named():
    """Answers differ a hundredfold in length, so taking turns leaves some ranks full while others are idle."""
    ranks = QWEN.replace(dp=4, max_num_seqs=2)
    load = km.Traffic(rate="1.5 /s", input_tokens=100, output_tokens=[10] * 3 + [1000])
    usual, by_load, in_turn = (
        km.replay(ranks, load, requests=2000, router=r).ttft for r in (None, "least-loaded", "round-robin")
    )
    assert usual == by_load < in_turn / 2


def test_short_answers_are_the_slow_tail():
    varied = CHAT.replace(output_tokens=km.Lognormal(median=200, p90=1500))
    for answer in km.forecast(QWEN, varied), km.replay(QWEN, varied):
        assert answer.user_speed_at(10) < 0.8 * answer.user_speed_at(90)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"router": "stiky"}, "sticky"),
        ({"requests": 5}, "duration"),
        ({"duration": "1 ms"}, "so short"),
        ({"duration": "1e9 h"}, "at most"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(km.KvmathError, match=message):
        km.replay(QWEN, CHAT, **options)


def test_a_fleet_replays_a_part_of_very_many_sessions(monkeypatch):
    monkeypatch.setattr("kvmath.planning.sizing.MOST_SESSIONS", 400)
    crowd, limits = CHAT.replace(count=2000, context=2000), {"ttft": "200 ms", "exclude": "tp, pp, disaggregated"}
    best = km.fleet("qwen3-8b", {"h100": 2}, crowd, **limits)[0]
    assert best.ttft.m == pytest.approx(km.replay(best.servers, crowd, duration="4 min").ttft_at(95).m, rel=0.2)


def test_sub_agents_do_not_count_towards_the_limit_on_percentiles():
    many, too_many = (km.forecast(QWEN, CHAT.replace(count=count, in_parallel=2)) for count in (20_000, 20_001))
    assert ["no percentiles" in " ".join(served.notes) for served in (many, too_many)] == [False, True]


def test_the_frontier_is_for_one_gpu():
    served = km.forecast(QWEN.replace(dp=2), CHAT)
    alone = km.forecast(QWEN.replace(dp=2), CHAT.replace(count=1))
    first = km.plot.frontier(served).lines[0].get_xydata()[0]
    assert first == pytest.approx([alone.user_speed.m, alone.total_throughput.m / 2])


def test_a_thrashing_server_has_one_tpot():
    crowd = CHAT.replace(count=80, output_tokens=km.Lognormal(median=200, p90=1000))
    assert km.forecast(QWEN, crowd).tpot.m == pytest.approx(km.replay(QWEN, crowd).tpot.m, rel=0.25)
