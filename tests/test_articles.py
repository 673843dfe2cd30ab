"""The article scripts hold, docs/figures.md is what they print, and a figure that drifts is caught."""

import importlib
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvmath as km

ROOT = Path(__file__).parent.parent
ARTICLES = ROOT / "examples" / "articles"
SCRIPTS = sorted(path.stem for path in ARTICLES.glob("[a-z]*.py") if path.stem != "figures_table")
FLOOR = km.Quantity("2.684 ms")


@pytest.fixture(autouse=True)
def _articles_importable(monkeypatch):
    monkeypatch.syspath_prepend(ARTICLES)


@pytest.fixture
def report(_articles_importable):
    return importlib.import_module("_report").Report("source", "title")


def run(script):
    return runpy.run_path(str(ARTICLES / f"{script}.py"), run_name="__main__")


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_holds_and_fits_the_screen(script, capsys):
    run(script)
    output = capsys.readouterr().out
    assert "derived: " in output
    assert max(map(len, output.splitlines())) <= 120


def test_figures_page_is_current_and_has_every_script(capsys):
    assert sorted(run("figures_table")["SCRIPTS"]) == SCRIPTS
    stale = "stale: run `python examples/articles/figures_table.py > docs/figures.md`"
    assert (ROOT / "docs" / "figures.md").read_text(encoding="utf-8") == capsys.readouterr().out, stale


def test_a_copied_script_fails_when_its_model_changes(tmp_path):
    for name in "_report.py", "tokenstack.py":
        shutil.copy(ARTICLES / name, tmp_path)
    script = tmp_path / "tokenstack.py"
    script.write_text(script.read_text().replace("layers: int = 80", "layers: int = 81"))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Drifted: KV a token, 80 layers: printed 320 KiB/token, ours 324 KiB/token" in result.stderr
    assert "DRIFTED" in result.stdout


@pytest.mark.parametrize("script", ["glm_on_16_h200s", "figures_table"])
def test_one_percent_of_drift_in_the_library_fails(script, monkeypatch):
    ridge_point = km.ridge_point
    monkeypatch.setattr(km, "ridge_point", lambda hardware: 1.01 * ridge_point(hardware))
    with pytest.raises(SystemExit, match="Drifted: H200 ridge"):
        run(script)


@pytest.mark.parametrize(
    ("kind", "arguments", "good", "bad"),
    [
        ("derived", {"ours": FLOOR}, {"printed": "2.7 ms"}, {"printed": "2.70 ms"}),
        ("derived", {"ours": FLOOR, "printed": "near 3 ms"}, {"read_as": "3 ms"}, {"read_as": "3.0 ms"}),
        ("derived", {"printed": "100", "within": 0.05}, {"ours": 104}, {"ours": 106}),
        ("derived", {"printed": "100", "within": 0.05}, {"ours": 96}, {"ours": 94}),
        ("corrected", {"ours": FLOOR, "printed": "2.5 ms", "why": ""}, {"by_hand": 2.684}, {"by_hand": 2.686}),
        ("corrected", {"ours": FLOOR, "by_hand": 2.684, "why": ""}, {"printed": "2.6 ms"}, {"printed": "2.7 ms"}),
        ("worked", {"ours": FLOOR, "by_hand": 2684}, {"unit": "us"}, {"unit": "ms"}),
        ("worked", {"ours": 994_512}, {"by_hand": 994_512}, {"by_hand": 994_513}),
        ("estimated", {"printed": "100", "within": 0.3}, {"ours": 71}, {"ours": 131}),
        ("claim", {"printed": "DCP8"}, {"ours": "DCP8"}, {"ours": "TP8, DCP8"}),
        ("input", {"printed": "3 ms"}, {"consistent": True}, {"consistent": False}),
    ],
)
def test_every_kind_of_check_can_fail(report, kind, arguments, good, bad):
    getattr(report, kind)("good", **arguments, **good)
    report.finish()
    getattr(report, kind)("bad", **arguments, **bad)
    with pytest.raises(SystemExit, match=r"^Drifted: bad: "):
        report.finish()


def test_quoted_figures_are_not_counted_as_checks(report, capsys):
    report.quoted("throughput", "1.62x")
    report.derived("floor", "2.7 ms", FLOOR)
    report.finish()
    assert "All 1 checks hold." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "name", "factor", "script"),
    [
        ("communication", "_dispatch_and_combine", 2, "deepseek_v3_insights"),
        ("communication", "_dispatch_and_combine", 0.5, "deepseek_v3_insights"),
        ("communication", "all_reduce", 0.1, "kipply"),
        ("hierarchy.pim", "_in_stack_floor", 10, "tokenstack"),
        ("hierarchy.pim", "energy", 10, "tokenstack"),
    ],
)
def test_a_wrong_formula_makes_a_figure_drift(module, name, factor, script, monkeypatch):
    formulas = importlib.import_module(f"kvmath.formulas.{module}")
    right = getattr(formulas, name)
    monkeypatch.setattr(formulas, name, lambda *numbers: factor * right(*numbers))
    with pytest.raises(SystemExit, match="Drifted"):
        run(script)
