"""What a checked command's Python can do to files. Most of these scripts import no torch."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from textwrap import dedent

import pytest

from mupkit.check.script import protocol
from mupkit.check.script.leftovers import Leftovers
from mupkit.check.script.overlay.copy_on_write import LARGEST_COPY
from tests.check.script.test_store import REQUEST
from tests.cli.helpers import contents

# As the watcher does, once a parameter is built.
BUILD_A_MODEL = "open(os.environ['MUPKIT_WATCH'] + '/weights', 'w').close()"


def python(*arguments, leftovers=None):
    """Run under the overlay, if there are `leftovers` to follow."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if leftovers:
            leftovers.begin_run(folder)
            (folder / protocol.REQUEST).write_text(json.dumps(asdict(REQUEST)))
        done = subprocess.run(
            [sys.executable, *arguments],
            env=protocol.environment_with({protocol.VARIABLE: str(folder)}) if leftovers else None,
            capture_output=True,
            text=True,
            timeout=120,
        )
        if leftovers:
            leftovers.end_run(folder)
    return done


def guarded(code, leftovers=None):
    """Return the notes of a script that must succeed."""
    leftovers = leftovers or Leftovers()
    imports = "import os, shutil, subprocess, sys\nfrom pathlib import Path\n"
    done = python("-c", imports + dedent(code), leftovers=leftovers)
    assert done.returncode == 0, done.stderr
    return " ".join(leftovers.notes())


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"old {Path(name).name}")


def state(folder):
    """Each entry's identity, mode and content, and a file's time."""
    entries = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        entries[path] = [status.st_ino, status.st_mode]
        if path.is_file() and not path.is_symlink():
            entries[path] += [status.st_mtime_ns, path.read_bytes()]
    return entries


def test_script_sees_its_changes_as_without_the_overlay_and_no_old_file_changes(here):
    folders = {side: [here / side / str(seed) for seed in range(40)] for side in ("real", "seen")}
    for folder in folders["real"] + folders["seen"]:
        plant(*(folder / name for name in ("a", "b", "d/a", "d/e/a")))
        (folder / "link").symlink_to("d")
    before = {side: state(here / side) for side in folders}
    script = Path(__file__).with_name("random_edits.py")
    real = python(script, *folders["real"])
    seen = python(script, *folders["seen"], leftovers=Leftovers())
    assert (real.returncode, seen.returncode) == (0, 0), real.stderr + seen.stderr
    for expected, line in zip(real.stdout.splitlines(), seen.stdout.splitlines(), strict=True):
        assert line == expected
    changed = {}
    for side in folders:
        after = state(here / side)
        changed[side] = [path for path in before[side] if after.get(path) != before[side][path]]
    assert (len(changed["real"]) > 100, changed["seen"]) == (True, [])


def test_other_processes_and_threads_see_the_same_changes(here):
    plant("config.txt", "settings.py", *(f"shards/{rank}" for rank in range(8)))
    before = contents(here)
    guarded("""
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        Path("config.txt").write_text("new")
        Path("settings.py").write_text("WIDTH = 64")
        child = "import settings; assert (open('config.txt').read(), settings.WIDTH) == ('new', 64)"
        subprocess.run([sys.executable, "-c", child], check=True)
        shards = sorted(Path("shards").iterdir())
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Path.write_text, shards, "abcdefgh"))
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(os.remove, shards[2:]))
        assert sorted(path.read_text() for path in Path("shards").iterdir()) == ["a", "b"]
    """)
    assert contents(here) == before


def test_old_file_is_safe_under_its_other_names_and_descriptors(here):
    plant("model.pt")
    before = state(here)
    notes = guarded("""
        import mmap
        os.link("model.pt", "best.pt")
        Path("best.pt").write_text("new")
        os.chmod("model.pt", 0), os.utime("model.pt", (0, 0))
        os.ftruncate(os.open("model.pt", os.O_WRONLY | os.O_APPEND), 3)
        with open(b"model.pt", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:1] = b"!"
        assert Path("model.pt").read_text() == "!ld"
        os.unlink("model.pt", dir_fd=os.open(".", os.O_RDONLY))
        assert os.listdir() == ["best.pt"]
    """)
    assert state(here) == before
    assert notes.endswith("they are as they were: model.pt.")


@pytest.mark.parametrize(
    "call",
    [
        "io.FileIO('a', 'w')",
        "posix.remove('a')",
        "posix.rename('a', 'b')",
        "posix.truncate('a', 0)",
    ],
)
def test_call_that_cannot_be_diverted_is_refused(call, here):
    plant("a")
    done = python("-c", f"import io, posix; {call}", leftovers=Leftovers())
    assert "PermissionError: mupkit check leaves existing files" in done.stderr
    assert contents(here) == {"a": b"old a"}


@pytest.mark.filterwarnings("ignore:.*(torch.jit|single process)")
def test_libraries_that_write_in_compiled_code_get_stand_ins(here):
    savers = """
        import numpy, pandas, safetensors.torch, sqlite3, tokenizers, torch
        from torch.distributed import checkpoint
        x = torch.full([4], VALUE)
        for name in ("model.pt", "modèle.pt"):
            torch.save(x, name)
            assert torch.load(name, mmap=name.isascii()).equal(x)
        safetensors.torch.save_file({"x": x}, "model.safetensors")
        assert safetensors.torch.load_file("model.safetensors")["x"].equal(x)
        checkpoint.save({"x": x}, checkpoint_id="sharded")
        checkpoint.load(loaded := {"x": torch.zeros(4)}, checkpoint_id="sharded")
        assert loaded["x"].equal(x)
        layer = torch.nn.Linear(int(VALUE), 1)
        torch.jit.script(layer).save("scripted.pt")
        assert torch.jit.load("scripted.pt").weight.equal(layer.weight)
        x.numpy().tofile("tokens.bin")
        assert numpy.fromfile("tokens.bin", "f4")[0] == VALUE
        pandas.DataFrame({"x": x}).to_parquet("table.parquet")
        assert pandas.read_parquet("table.parquet")["x"][0] == VALUE
        words = tokenizers.models.WordLevel({"a": int(VALUE)}, unk_token="a")
        tokenizers.Tokenizer(words).save("tokenizer.json")
        assert tokenizers.Tokenizer.from_file("tokenizer.json").token_to_id("a") == VALUE
        with sqlite3.connect("runs.db") as database:
            database.execute(f"create table run{int(VALUE)} (loss)")
    """
    exec(dedent(savers).replace("VALUE", "1.0"))
    before = contents(here)
    notes = guarded(savers.replace("VALUE", "2.0"))
    assert contents(here) == before
    assert all(name in notes for name in before)


def test_corpus_too_large_to_copy_is_mapped_privately_or_refused(here):
    with open("corpus.bin", "wb") as file:
        file.truncate(LARGEST_COPY + 1)
    code = "import numpy; m = numpy.memmap('corpus.bin'); m[0] = 7; m.flush(); print(m[0]);"
    done = python("-c", code + "open('corpus.bin', 'r+b')", leftovers=Leftovers())
    assert (done.stdout, "too large to copy" in done.stderr) == ("7\n", True)
    with open("corpus.bin", "rb") as file:
        assert file.read(1) == b"\0"


def test_data_caches_and_logs_stay_and_checkpoints_and_locks_go(here):
    plant("train.log")
    code = f"""
        assert not Path("runs").exists() and not Path("build/lock").exists()
        Path("tokens.tmp").write_text("prepared")
        os.replace("tokens.tmp", "tokens.bin")
        os.makedirs("build", exist_ok=True), os.open("build/lock", os.O_CREAT | os.O_EXCL)
        {BUILD_A_MODEL}
        for name in ("runs/tmp/model.pt", "cache/index.npy", "cache/checkpoints/model.pt"):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            Path(name).write_text("new")
        os.rename("runs/tmp", "runs/step-0"), os.symlink("step-0", "runs/latest")
        for name in ("train.log", "new.log"):
            print(" more", file=open(name, "a"), end="")
    """
    leftovers = Leftovers()
    for _ in range(2):
        notes = guarded(code, leftovers)
    assert contents(here) == {
        "train.log": b"old train.log more more",
        "new.log": b" more more",
        "tokens.bin": b"prepared",
        "cache/index.npy": b"new",
    }
    assert notes == (
        "Created, and removed after each run: build/lock, runs/latest, cache/checkpoints/model.pt, "
        "runs/step-0/model.pt. Created, and left in place: new.log, tokens.bin, cache/index.npy."
    )


def test_file_that_another_program_moves_into_a_new_folder_is_still_the_users(here):
    plant("model.pt")
    guarded(f"""
        {BUILD_A_MODEL}
        os.mkdir("backup"), os.mkdir("build")
        subprocess.run("mv model.pt backup; touch build/kernel.o", shell=True, check=True)
        shutil.rmtree("backup"), shutil.rmtree("build")
    """)
    assert (contents(here), os.listdir()) == ({"backup/model.pt": b"old model.pt"}, ["backup"])


def test_many_files_are_counted_by_their_folder(here):
    plant("best.pt", *(f"out/step-{step}/{rank}.pt" for step in (1, 2) for rank in range(40)))
    notes = guarded("shutil.rmtree('out'), os.remove('best.pt')")
    assert "best.pt, out, out/step-1/ (41 files), out/step-2/ (41 files)" in notes


def test_draft_that_replaces_an_old_file_is_reported_under_that_name_alone(here):
    plant("last.ckpt")
    notes = guarded("Path('draft').write_text('new'), os.replace('draft', 'last.ckpt')")
    assert contents(here) == {"last.ckpt": b"old last.ckpt"}
    assert notes.endswith("they are as they were: last.ckpt.")
