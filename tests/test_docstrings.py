"""Every public name explains itself, with an example that runs."""

import doctest
import importlib
import inspect
import pkgutil

import pytest
import torch

from tests.helpers import python
from tests.release.surface import PUBLIC, members


def examples_of(path):
    docstring = pkgutil.resolve_name(path).__doc__
    return doctest.DocTestParser().get_doctest(docstring, {}, path, None, None)


@pytest.mark.parametrize("path", PUBLIC)
def test_docstring_has_its_sections_and_names_every_argument(path):
    item = pkgutil.resolve_name(path)
    sections = ["Args:", "Example:"]
    if not (inspect.isclass(item) and issubclass(item, Exception)):
        if "**settings" not in item.__doc__:
            sections += inspect.signature(item).parameters
        sections += [] if path == "mupkit:Finding" else ["Raises:"]
    if inspect.isfunction(item) and inspect.signature(item).return_annotation is not None:
        sections.append("Returns:")
    assert [section for section in sections if section not in item.__doc__] == []
    assert [name for name in members(path) if not inspect.getdoc(pkgutil.resolve_name(name))] == []


def test_examples_run(tmp_path):
    """In a process of their own, because the engines' examples join a process group."""
    result = python("-m", __name__, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    importlib.import_module("deepspeed")  # it logs to standard output as it is imported
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for path in PUBLIC:
        torch.manual_seed(0)
        test = examples_of(path)
        test.globs[path.partition(":")[2]] = pkgutil.resolve_name(path)
        assert runner.run(test).attempted, path
    raise SystemExit(runner.failures)
