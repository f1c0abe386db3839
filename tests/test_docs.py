"""The manual's examples run as they stand, print what it shows, and its links resolve."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import api_reference
from tests.helpers import ROOT

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(?<= )\d+(?:\.\d+)?(?=,? )")


def blocks(page, *languages):
    return [block for block in BLOCK.findall(page.read_text("utf-8")) if block[0] in languages]


def shows(shown, output):
    """Whether the output holds the shown text, where `...` stands for anything.

    Line breaks do not count, and a number may be off by a fifth, since it comes from training.
    """
    shown, output = (f" {' '.join(text.split())} " for text in (shown, output))
    pattern = ".*".join(
        r"([\d.]+)".join(map(re.escape, NUMBER.split(part))) for part in shown.split("... ")
    )
    match = re.search(pattern, output)
    return bool(match) and all(
        math.isclose(float(real), float(stated), rel_tol=0.2)
        for real, stated in zip(match.groups(), NUMBER.findall(shown), strict=True)
    )


def run_commands(text):
    """All but the set-up, which the tests' own environment has been through."""
    lines = [line for line in text.splitlines() if not line.startswith(("make ", "source "))]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-ec", "\n".join(lines)],
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == int("Verdict: fail" in result.stdout), result.stdout + result.stderr
    return result.stdout


def apply_diff(diff, script):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in signs)
        for signs in (" -", " +")
    )
    assert script.read_text().count(old) == 1, old
    script.write_text(script.read_text().replace(old, new))


@pytest.fixture
def follow(here, monkeypatch, capsys):
    """Do what a page says, block by block, in a folder that holds the examples."""
    shutil.copytree(ROOT / "examples", here / "examples")
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def follow(page, script):
        output = ""
        for language, text in blocks(page, "sh", "diff", "python", "text"):
            if language == "sh":
                output = run_commands(text)
            elif language == "diff":
                apply_diff(text, script)
            elif language == "python":
                try:
                    exec(compile(text, page.name, "exec"), {"__name__": "__main__"})
                finally:
                    sys.modules.pop(script.stem, None)
                output = capsys.readouterr().out
            else:
                assert shows(text, output), f"{page.name} shows\n{text}\nin place of\n{output}"

    return follow


def test_readme_shows_a_real_verdict_and_its_fix_passes(follow):
    assert blocks(README, "py", "") == []
    follow(README, Path("examples/train.py"))
    (check,) = (text for _, text in blocks(README, "sh") if "mupkit check" in text)
    assert "Verdict: pass" in run_commands(check)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::mupkit.MupkitWarning", "ignore:.* is inconclusive")
def test_tutorial_runs_from_the_script_to_the_guarded_run(follow):
    assert blocks(TUTORIAL, "py", "") == []
    follow(TUTORIAL, Path("gpt.py"))


def test_shown_output_must_match_in_words_and_roughly_in_numbers():
    shown = "...\nlr is 0.020, and\n goes as width^-1.0 ...\nfail"
    assert shows(shown, "first lr is 0.021, and goes as width^-1.0 and so on fail")
    assert not shows(shown, "first lr is 0.04, and goes as width^-1.0 and so on fail")
    assert not shows(shown, "first lr is 0.021, and goes as width^-0.9 and so on fail")
    assert not shows(shown, "first lr is 0.021, and goes as width^-1.0 and so on pass")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (README, TUTORIAL) and blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_examples_run(page, here):
    """The examples carry their own assertions, and each may use the names of those before it."""
    code = "\n".join(text for _, text in blocks(page, "python"))
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
    return anchor in anchors or anchors.count(anchor.removesuffix("-1")) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^):]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page.parent, page)] == []


def test_pages_that_the_source_names_exist():
    sources = [path for name in ("mupkit", "examples") for path in (ROOT / name).rglob("*.py")]
    text = "".join(path.read_text("utf-8") for path in sources)
    links = re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text)
    assert links
    assert [link for link in links if not resolves(link, ROOT)] == []


def test_readme_lists_every_page():
    text = README.read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in text] == []


def test_api_reference_is_current():
    stale = "Run `python -m scripts.api_reference`."
    assert api_reference.PAGE.read_text("utf-8") == api_reference.render(), stale
