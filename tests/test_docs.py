"""The manual's examples run as they stand, print what it shows, and its links resolve."""

import re
import sys

import pytest

from mupkit.cli.main import main
from scripts import api_reference
from scripts.walk_page import BLOCK, PageError, blocks, run_block, shows, walk
from tests.helpers import ROOT

README, TUTORIAL, INDEX = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture
def reader(here, monkeypatch):
    """An empty folder, in which commands use this checkout's mupkit."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return here


def commands(page):
    text = "".join(text for _, text in blocks(page, "sh")).replace("\\\n", "")
    return {" ".join(line.partition("#")[0].split()) for line in text.splitlines()} - {""}


@pytest.mark.slow
def test_tutorial_runs_from_the_script_to_the_guarded_run(reader):
    """CI walks it too, from the wheel, in scripts/try_install.sh."""
    walk(TUTORIAL)
    assert (reader / "gpt.py").read_bytes() == (ROOT / "examples/gpt.py").read_bytes()


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)
def test_first_pages_have_no_fragment_that_is_never_run(page):
    assert blocks(page, "py", "diff", "") == []


def test_readme_commands_are_those_of_the_tutorial_and_the_makefile():
    """So they are tested there, and the sweep is not run twice."""
    makefile = (ROOT / "Makefile").read_text("utf-8")
    (demo,) = re.findall(r"^demo:.*\n\t\$\(BIN\)/(.*)", makefile, re.MULTILINE)
    set_up = {"make demo", "make test", "source .venv/bin/activate", demo}
    assert commands(README) - commands(TUTORIAL) == set_up


def test_readme_example_prints_what_it_shows(reader):
    (_, code), (_, shown) = blocks(README, "python", "text")
    run_block("python", code, shown)


def test_edit_that_the_guide_shows_mends_the_example(here):
    ((_, diff),) = blocks(ROOT / "docs/guides/check.md", "diff")
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in signs)
        for signs in (" -", " +")
    )
    (here / "train.py").write_text((ROOT / "examples/train.py").read_text().replace(old, new))
    command = [sys.executable, "train.py", "--width={width}"]
    assert main(["check", "--widths", "64", "256", "--seeds", "1", "--", *command]) == 0


def test_shown_output_must_match_in_words_and_roughly_in_numbers():
    shown = "...\nlr is 0.020, and\n goes as width^-1.0 ... 2.0\nfail"
    assert shows(shown, "first lr is 0.021, and goes as width^-1.0 and so on 2.1 fail")
    assert not shows(shown, "first lr is 0.04, and goes as width^-1.0 and so on 2.1 fail")
    assert not shows(shown, "first lr is 0.021, and goes as width^-0.9 and so on 2.1 fail")
    assert not shows(shown, "first lr is 0.021, and goes as width^-1.0 and so on nan fail")
    assert not shows(shown, "first lr is 0.021, and goes as width^-1.0 and so on 2.1 pass")
    assert not shows(shown, "2.1 fail: lr is 0.021, and goes as width^-1.0")


@pytest.mark.parametrize(
    ("code", "shown", "complaint"),
    [
        ("echo one", "two", "printed\n\none"),
        ("false\necho one", "...", "ended with status 1"),
        ("echo Verdict: fail", "Verdict: fail", "ended with status 0"),
        ("echo Verdict: fail; exit 2", "Verdict: fail", "ended with status 2"),
    ],
)
def test_walk_stops_at_a_block_that_does_not_do_what_the_page_says(code, shown, complaint, here):
    page = here / "page.md"
    page.write_text(f"```sh\ntouch first\n```\n```sh\n{code}\n```\n```text\n{shown}\n```\n")
    with pytest.raises(PageError, match=complaint):
        walk(page)
    assert (here / "first").exists()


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


def test_index_lists_every_page():
    links = re.findall(r"\]\(([^):#]+)", prose(INDEX))
    listed = {(INDEX.parent / link).resolve() for link in links}
    assert set(INDEX.parent.rglob("*.md")) - listed == {INDEX}


def test_api_reference_is_current():
    stale = "Run `python -m scripts.api_reference`."
    assert api_reference.PAGE.read_text("utf-8") == api_reference.render(), stale
