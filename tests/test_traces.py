"""Traces as they are published and saved, and their hit rates against a plain LRU cache."""

import json
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvmath as km
from kvmath.serving.trace import reused

PLAIN = "timestamp_s,input_tokens,output_tokens\n10.5,1200,30\n11.125,24000,1500\n1310.5,512,8\n"
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,1200,30\n"
    "2023-11-17 00:00:00.1250000,24000,1500\n2023-11-17 00:21:39.5000000,512,8\n"
)


@pytest.fixture
def saved(tmp_path):
    def save(text, name):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def mooncake(*requests):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    return lines(dict(zip(keys, request, strict=False)) for request in requests)


def turn(t, blocks, think=None):
    return {"t": t, "type": "n", "in": 64 * len(blocks) + 10, "out": 100, "hash_ids": blocks, "think_time": think}


def session(*requests):
    return {"id": "a", "block_size": 64, "hash_id_scope": "local", "requests": requests}


MOONCAKE = mooncake((0, 1200, 30, [0, 1, 2]), (625, 24000, 1500, [*range(47)]), (1_300_000, 512, 8, [0]))
SUBAGENT = {"t": 30, "type": "subagent", "requests": [turn(0, [7], 0), turn(5, [7, 8], 4)]}
AGENT = json.dumps(session(turn(0, [1, 2], 0), turn(20, [1, 2, 3], 16), SUBAGENT))
SAME_TRACE = {
    "plain": PLAIN,
    "azure": AZURE,
    "azure with zones": AZURE.replace("0000,", "+00:00,"),
    "day first": AZURE.replace("2023-11-16", "16.11.2023").replace("2023-11-17", "17.11.2023"),
    "american": AZURE.replace("2023-11-16", "11/16/23").replace("2023-11-17 00", "11/17/23 0"),
    "burstgpt": PLAIN.replace("timestamp_s,input_tokens,output_tokens", "Timestamp,Request tokens,Response tokens"),
    "mooncake": MOONCAKE,
    "qwen": mooncake((0, 1200, 30), (0.625, 24000, 1500), (1300, 512, 8)).replace("{", '{"chat_id": 1, '),
    "milliseconds": "Time (ms)\tInput tokens\tOutput tokens\n0\t1,200\t30\n625\t24,000\t1,500\n1,300,000\t512\t8\n",
    "german": "Last\n\ntimestamp_s;input_tokens;output_tokens\n10,5;1.200;30\n11,125;24.000;1.500\n;;\n1.310,5;512;8\n",
    "unsorted": "id,output_tokens,input_tokens,timestamp_s\nc,8,512,1300\na,30,1200,0\nb,1500,24000,0.625\n",
    "numpy": "# " + PLAIN.replace("1200", "1.2e+03"),
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_form_gives_the_same_trace(saved, form):
    trace = km.load_trace(saved(SAME_TRACE[form], "trace.txt"))
    assert (len(trace), trace.arrivals.tolist(), trace.notes) == (3, [0, 0.625, 1300], ())
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1200, 24000, 512], [30, 1500, 8])
    assert trace.traffic().rate.magnitude == pytest.approx(2 / 1300)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a,b\n1,2\n", "no header"),
        (PLAIN.splitlines()[0], "no requests"),
        (PLAIN.replace("timestamp_s", "timestamp"), "no unit"),
        (PLAIN.replace("timestamp_s", "ts"), "no timestamp_s"),
        (PLAIN.replace("output_tokens", "other"), "no output_tokens"),
        (PLAIN.replace("1200", "-5"), "line 2: input_tokens"),
        (PLAIN.replace("512", "512.5"), "line 4: input_tokens"),
        (PLAIN.replace("10.5,1200", "#DIV/0!,1200"), "line 2: timestamp_s"),
        (PLAIN.replace("11.125", "nan"), "line 3: timestamp_s"),
        (PLAIN.replace(",8\n", "\n"), "line 4: has 2 cells"),
        ("timestamp_s;input_tokens;output_tokens\n1;5;5\n1.250;5;5\n", "line 3.*ambiguous"),
        (AZURE.replace("2023-11-16", "01/02/2023").replace("2023-11-17", "02/02/2023"), "day and month"),
        (AZURE.replace("2023-11-17 00:21", "21"), "line 4.*not a date and time"),
        (AZURE.replace("0000,1200", "Z,1200"), "time zone"),
        (MOONCAKE.replace("[0]", "[[0]]"), "line 3: hash_ids"),
        (MOONCAKE.replace('"output_length": 1500', '"other": 1'), "line 2: output_tokens"),
        (MOONCAKE[:-5], "line 3: is not valid JSON"),
        (AGENT.replace('"in": 202', '"in": -1'), "session 'a': the request at 20 s: in"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_trace_names_its_line_and_cause(saved, text, said):
    with pytest.raises(km.KvmathError, match=f"t.txt.*{said}"):
        km.load_trace(saved(text, "t.txt"))


def test_a_trace_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(km.KvmathError, match="limit of 512 MiB"):
        km.load_trace(tmp_path / "t.csv")


def test_failed_requests_are_noted(saved):
    trace = km.load_trace(saved(PLAIN + "1400,0,0\n1500,7,0\n#1600,7,7\n", "t.csv"))
    assert trace.output_tokens.tolist() == [30, 1500, 8, 1]
    for note, said in zip(trace.notes, ("line 7", "1 of 5 requests have no prompt", "no output"), strict=True):
        assert said in note


def plain_lru(prompts, slots):
    cache, hits = OrderedDict(), []
    for blocks, tokens in prompts:
        found = next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))
        hits.append(min(512 * found, tokens))
        for block in blocks:
            cache[block] = cache.pop(block, None)
        while len(cache) > slots:
            cache.popitem(last=False)
    return hits


stretch = st.builds(lambda first, length: [*range(first, first + length)], st.integers(0, 9), st.integers(1, 4))
prompt = st.lists(stretch, min_size=1, max_size=3).map(lambda parts: [block for part in parts for block in part])


@given(prompts=st.lists(st.tuples(prompt, st.integers(0, 511)), min_size=1, max_size=20))
def test_hits_are_those_of_a_plain_lru_cache_at_every_capacity(tmp_path_factory, prompts):
    prompts = [(blocks, 512 * len(blocks) - short) for blocks, short in prompts]
    path = tmp_path_factory.getbasetemp() / "hits.jsonl"
    path.write_text(mooncake(*((0, tokens, 1, blocks) for blocks, tokens in prompts)))
    trace, hits = km.load_trace(path), [plain_lru(prompts, slots) for slots in range(15)]
    assert reused(trace).tolist() == hits[-1]
    assert trace.hit_rate(tokens=512 * np.arange(15)) == pytest.approx(np.sum(hits, 1) / trace.input_tokens.sum())


def test_blocks_follow_their_requests_into_order_of_arrival(saved):
    text = mooncake((9, 40, 1, ["a", "b", 2**70]), (0, 16, 1, ["a"]), (5, 32, 1, ["a", "b"]))  # blocks of 16
    trace = pickle.loads(pickle.dumps(km.load_trace(saved(text, "t.jsonl"))))
    assert reused(trace).tolist() == [0, 16, 32]
    assert trace.hit_rate(tokens="1K") == trace.traffic().prefix_hit == 48 / 88


def test_agent_sessions_share_no_blocks_and_give_their_mean_turn(saved, tmp_path):
    saved(AGENT, "a.json"), saved(AGENT, "b.json")
    trace = km.load_trace(tmp_path)
    assert trace.arrivals.tolist() == [0, 0, 20, 20, 30, 30, 35, 35]
    assert reused(trace).tolist() == [0, 0, 128, 128, 0, 0, 64, 64]
    mean = km.Sessions(count=8, context=48, new_tokens=90, output_tokens=100, pause="5 s")  # of prompts of 138
    assert trace.sessions(count=8).replace(workload=None, handling="0 s") == mean
    assert trace.sessions(count=8, max_pause="4 s").replace(workload=None, handling="0 s") == mean.replace(pause="2 s")


def test_a_recorded_pause_follows_the_answer_before_it(saved):
    """A request's think_time is the wait that led up to it."""
    turns = turn(0, [1], 0), turn(10, [1, 2], 7), turn(100, [1, 2, 3], 80), turn(105, [1, 2, 3, 4], 2)
    (talk,) = km.load_trace(saved(json.dumps(session(*turns)), "a.json")).sessions(count=1).workload.conversations
    assert talk.main.pauses[:3].tolist() == [7, 80, 2]


def test_what_a_trace_does_not_record_is_not_made_up(saved):
    trace = km.load_trace(saved(PLAIN, "t.csv"))
    with pytest.raises(km.KvmathError, match="hash_ids"):
        trace.hit_rate(tokens=1000)
    with pytest.raises(km.KvmathError, match="sessions"):
        trace.sessions(count=1)


@pytest.mark.parametrize("requests", [50, 5000])
def test_bursts_are_told_from_poisson_arrivals(saved, requests):
    def arrivals(gaps):
        rows = "".join(f"{time:.4f},10,10\n" for time in np.cumsum(gaps))
        return km.load_trace(saved("timestamp_s,input_tokens,output_tokens\n" + rows, "t.csv")).traffic().arrivals

    gaps = np.random.default_rng(0).exponential(0.5, (10, requests))
    assert {arrivals(sample) for sample in gaps} == {"poisson"}
    assert arrivals(np.where(np.arange(requests) % 25, 0.01, 100 * gaps[0])) == "bursty"


@pytest.mark.parametrize("separator", ";\t|")
def test_a_point_that_may_mark_thousands_is_never_guessed(saved, separator):
    text = "timestamp_s;input_tokens;output_tokens\n0;2.000;5\n3;900;5\n".replace(";", separator)
    with pytest.raises(km.KvmathError, match="ambiguous"):
        km.load_trace(saved(text, "t.csv"))
    assert km.load_trace(saved(text.replace("2.000", "2.500"), "t.csv")).input_tokens.tolist() == [2500, 900]
