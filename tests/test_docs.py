import re

import pytest

import mupkit
from tests.helpers import ROOT
from zoo.builtin import neox, text_batches

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """The examples carry their own assertions."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_readme_example_runs_on_the_users_own_names(capsys):
    (example,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    own = {
        "build": neox(num_layers=1, intermediate_size=32),
        "build_any": lambda width: mupkit.parametrize(neox(), width, 64),
        "batches": text_batches(),
        "optimizer_fn": mupkit.make_optimizer,
    }
    exec(example, own)
    assert capsys.readouterr().out == "pass []\n"
