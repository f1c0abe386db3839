import gc
import os

import pytest
import torch

# Tests run two at a time.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Stored runs and exact comparisons are the CPU's.
if not os.environ.get("MUPKIT_GPU_TESTS"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "MUPKIT_DEVICE": "cpu"}


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("MUPKIT_ALL_TESTS"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The launchers take longest, and would otherwise be left running alone at the end.
    items.sort(key=lambda item: item.path.name != "test_launchers.py")


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk all that was imported."""
    gc.freeze()


@pytest.fixture
def gc_freeze():
    """For a test that calls it, as a user's script may."""
    yield gc.freeze
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUPKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A new working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
