"""What a newcomer sees at 80 columns, in a REPL and on the command line."""

import re
import shlex

import numpy as np
import pytest

import kvmath as km
from kvmath.cli.main import main


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(shlex.split(line))
        return capsys.readouterr()[bool(status)]

    return run


def cells(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize(
    "asked",
    [
        lambda d: d.model,
        lambda d: d.hardware,
        lambda d: km.prefill(d, tokens="100k"),
        lambda d: km.decode(d, context="8k").explain(),
        lambda d: km.decode(d, context=["8k", "32k"]),
        lambda d: km.compare({tp: km.decode(d.replace(tp=tp), context="8k") for tp in (1, 2, 4, 8)}),
    ],
)
def test_a_repr_keeps_to_the_terminal_and_loses_no_figure(asked, glm, monkeypatch):
    result = asked(glm.replace(tp=8))
    narrow = repr(result)
    monkeypatch.setenv("COLUMNS", "500")
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, repr(result).splitlines()))
    assert set(re.findall(r"\d[\d,.]*", narrow)) == set(re.findall(r"\d[\d,.]*", repr(result)))


def test_the_text_of_a_derivation_does_not_hang_on_the_terminal(llama, monkeypatch):
    narrow = str(km.decode(llama, context=9).explain())
    monkeypatch.setenv("COLUMNS", "500")
    assert str(km.decode(llama, context=9).explain()) == narrow


def test_a_wide_grid_goes_on_below_with_both_of_its_inputs(llama):
    rows = cells(repr(km.capacity(llama, context=["8k", "32k"])))
    assert [row[0] for row in rows].count("32,000") > 1
    grid = km.decode(llama, context=["8k", "32k"], batch=np.array([[1], [512]]))
    names = "floor", "serial", "throughput", "flops", "bytes", "intensity", "bound"
    first, second = (row[2:] for row in cells(repr(grid)) if row[:2] == ["32,000", "512"])
    assert first + second == [str(getattr(grid, name)[1, 1]) for name in names]


def test_the_catalogue_has_one_row_for_each_name(run):
    assert ["deepseek-v3", "671B", "37.6B", "627 GiB", "68.6 KiB/token", "163,840"] in cells(run("list models"))
    hardware = cells(run("list hardware"))
    assert ["FLOP/B", "GB/s"] in hardware
    assert ["b200", "178 GiB", "8 TB/s", "2.25 PFLOP/s", "281", "900", "1 kW"] in hardware


def test_fit_gives_its_verdict_and_fixes_before_its_notes(run):
    printed = run("fit llama-3.1-70b 4090 --context 8k")
    assert printed.index("It does not fit") < printed.index("--tp 8") < printed.index("* Assumed")


def test_like_notes_are_one(glm, llama):
    (savings,) = km.decode(glm.replace(tp=2, dp=4), context="8k").notes
    assert all(word in savings for word in ("skewed", "dispatch", "all-reduces", "L2"))
    (assumed,) = km.restore(llama, "nvme-of", tokens="32k").notes
    assert all(figure in assumed for figure in ("100 TB", "12.5 GB/s", "100 us"))


def test_a_sweep_says_what_its_figures_are_for(llama):
    assert "total: per GPU" in repr(km.kv_shard(llama.replace(tp=2), context=["8k", "32k"]))
