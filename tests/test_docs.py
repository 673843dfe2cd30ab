"""Every snippet in the README and the manual runs, and prints what it shows."""

import doctest
import re
import shlex
import textwrap

import pytest
from support import ROOT

import kvmath as km
from kvmath.cli.main import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
SNIPPETS = [
    pytest.param(language, textwrap.dedent(code), id=f"{page.name}-{language}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.M | re.S))
    if language != "text"
]


@pytest.mark.parametrize(("language", "code"), SNIPPETS)
def test_snippet(language, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if language == "pycon":
        assert (
            doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, {}, "snippet", None, 0)).failed == 0
        )
    elif language == "python":
        exec(compile(code, "snippet", "exec"), {"__name__": "__main__"})
    elif language == "console":
        for command, shown in re.findall(r"^\$ kvmath (.*)\n((?:[^$].*\n|\n)*)", code, re.M):
            with pytest.raises(SystemExit, match="0"):
                main(shlex.split(command))
            printed = capsys.readouterr().out
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
    elif language == "yaml":
        name, loader = re.match(r"# (\S+), for (\w+)", code).groups()
        (tmp_path / name).write_text(code)
        assert getattr(km, loader)(name).name == name.removesuffix(".yaml")
    elif language == "csv":
        (tmp_path / "runs.csv").write_text(code)
        assert km.calibrate("runs.csv").runs == code.count("\n") - 1
    else:  # a command that installs is run by CI itself
        assert language == "sh"
        assert code in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert re.search(rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.M | re.I)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in km.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_a_page_leads_with_its_question_and_a_line_that_runs(page):
    _, opening, rest = page.read_text().split("\n## ")[0].split("\n\n", 2)
    assert "?" in opening
    assert re.search(r"^```(pycon|python|console|yaml|csv)$", rest, re.M)
