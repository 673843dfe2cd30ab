"""What vLLM 0.33 and 0.35 did on a stubbed GPU. docs/validation.md has the method."""

import json

import pytest
from support import ROOT

import kvmath as km
from kvmath.engines import engine_of
from kvmath.specs.view import view_of

RUNS = [json.loads(line) for line in (ROOT / "tests" / "vllm_dry_runs.jsonl").read_text().splitlines()]
SIZED = [run for run in RUNS if "tokens" in run]
REFUSED = [run for run in RUNS if "layout" in run and "tokens" not in run]
PAIRS = [run for run in RUNS if "pairs" in run]


def name(run):
    model = run["model"] if isinstance(run["model"], str) else run["model"]["model_type"]
    return f"{model}-{run['gpu']}"


def deployment(run, layout):
    specs = {"kv_placement": km.HiSparse, "lora": km.Lora}
    options = {key: specs[key](**value) if key in specs else value for key, value in layout.items()}
    return km.Deployment(run["model"], run["gpu"], **options)


def startup(run):
    layout = run["layout"] | {"kv_cache_memory": f"{run['kv_gib']} GiB"}
    return km.vllm_startup(deployment(run, layout), **run["flags"])


@pytest.mark.parametrize("run", SIZED, ids=name)
def test_the_pool(run):
    log = startup(run)
    assert (log.blocks, log.block_tokens) == (run["blocks"], run["block_tokens"])
    assert log.tokens_per_rank == pytest.approx(run["tokens"], rel=1e-4)
    assert any("block for each" in note for note in log.notes) == (not run["starts"])


@pytest.mark.parametrize("run", REFUSED, ids=name)
def test_the_refusals(run):
    with pytest.raises(km.KvmathError):
        startup(run)


@pytest.mark.parametrize("run", PAIRS, ids=name)
def test_the_pairs(run):
    sides = [view_of(deployment(run, run[role])) for role in ("prefill", "decode")]
    assert (engine_of("vllm 0.35").pairing_refusal(*map(engine_of("vllm 0.35").as_served, sides)) is None) == run[
        "pairs"
    ]
