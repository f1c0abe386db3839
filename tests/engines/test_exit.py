"""A thread of gloo's that runs while Python shuts down can abort a job that has succeeded."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
SCRIPT = """
import atexit, pathlib, sys

def count_threads():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    print(sum("gloo" in name.read_text() for name in names))

atexit.register(count_threads)
from mupkit.cli.main import main
assert main(["check", "--widths", "32", "128", "--seeds", "1", "--engine", sys.argv[1]]) == 0
count_threads()
"""


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_no_thread_outlives_the_process_group(engine, tmp_path):
    command = [sys.executable, "-c", SCRIPT, engine]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=True
    )
    running, at_exit = map(int, done.stdout.split()[-2:])
    assert running > 0 and at_exit == 0
