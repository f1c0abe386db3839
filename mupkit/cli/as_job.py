"""`--slurm` for `check` and `fix`: the whole command is one job, whose output is shown here.

A check's runs are short, and must follow one another, so they share one wait in the queue.
"""

import shutil
import subprocess
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import dropwhile
from pathlib import Path

from mupkit.cli import terminal
from mupkit.cli.check_own_loop import script_check
from mupkit.cli.status import BAD_INPUT, STATUS
from mupkit.errors import MupkitError
from mupkit.jobs import slurm
from mupkit.jobs.cluster import JOBS, Cluster
from mupkit.jobs.pools import Failure
from mupkit.jobs.processes import describe_status
from mupkit.jobs.retries import run_all
from mupkit.util import files, folders
from mupkit.util.limits import RETRIES

_FOLLOW_SECONDS = 1.0


def _without_slurm(words: Sequence[str]) -> list[str]:
    """Return a command line less each `--slurm` and its values. The user's command stays whole."""
    flags = list(words[: words.index("--")] if "--" in words else words)
    kept, rest = [], flags
    while rest:
        word, *rest = rest
        if word == "--slurm":
            rest = [*dropwhile(lambda value: not value.startswith("-"), rest)]
        elif not word.startswith("--slurm="):
            kept.append(word)
    return [*kept, *words[len(flags) :]]


class _Run:
    """What the job calls. Its words may hold secrets, and so travel with the function."""

    def __init__(self, words: Sequence[str], output: Path) -> None:
        self._words, self._output = words, output

    def __call__(self) -> int | Failure:
        command = [sys.executable, "-u", "-m", "mupkit", *self._words]
        # If the job is stopped, this waits for the check to clear up, where `run` would kill it.
        with (
            files.open_private(self._output, "ab") as output,
            subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as process,
        ):
            status = process.wait()
        return (
            status if status in (*STATUS.values(), BAD_INPUT) else Failure(describe_status(status))
        )


@contextmanager
def _following(path: Path) -> Iterator[None]:
    """Print what is added to a file during the block. Then delete it: it may hold secrets."""
    files.open_private(path, "ab").close()
    ended, place = threading.Event(), 0

    def follow() -> None:
        nonlocal place
        is_last = False
        while not is_last:
            is_last = ended.wait(_FOLLOW_SECONDS)
            # On a network's file system, only opening a file anew shows another node's writes.
            with open(path, errors="replace") as output:
                output.seek(place)
                shutil.copyfileobj(output, sys.stdout)
                place = output.tell()
            sys.stdout.flush()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        path.unlink()


def run(args: Namespace) -> int:
    options = slurm.read_options(args.slurm)
    if args.script is not None:
        script_check(args)  # bad input is refused before any wait
    folder = files.private_folder(Path(args.out or folders.RUNS / args.command).absolute() / JOBS)
    words, output = _without_slurm(args.words), folder / "output.txt"
    # With --resume, the job of a killed command is picked up. Any other is cancelled.
    name = files.checksum(files.to_json([word for word in words if word != "--resume"]))[:8]
    with folders.locked(folder), _following(output):
        pool = Cluster(_Run(words, output), slurm.executor_for(options, folder, 1), folder, int)
        with closing(pool):
            pool.cancel_left(but=[name] if args.resume else [])
            terminal.say("Waiting for a job on Slurm. Ctrl-C cancels it.")
            ((_, outcome),) = run_all(
                pool,
                {name: ()},
                RETRIES,
                lambda _, why: terminal.say(f"Trying again. {why.problem}"),
            )
    if isinstance(outcome, Failure):
        raise MupkitError(f"The job gave no result. {outcome.problem}\n{outcome.details}".rstrip())
    return outcome
