"""`install` changes a whole process, so each use of it gets one, forked with torch imported."""

import functools
import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import mupkit
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from mupkit.fix.command_fix import BEFORE, fix_command
from tests.fix import decoder
from tests.transfer.helpers import load_setup

BASE, WIDTHS = 32, (32, 64, 128)
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "torch._dynamo", "mupkit.check.watch.api"])
_FOLDERS = tempfile.TemporaryDirectory()


def _call(folder, options, function, *args):
    torch.set_num_threads(1)
    if folder:
        load_setup(folder).install(**options)
    return pickle.dumps(function(*args))  # or torch would pass tensors by memory that ends here


def under(folder, function, *args, **options):
    """Call a function in a new process, which has installed a folder's file unless that is None."""
    with ProcessPoolExecutor(1, _FORKS) as pool:
        return pickle.loads(pool.submit(_call, folder, options, function, *args).result(300))


def _observed(train, records, seeds):
    for width in WIDTHS:
        for seed in range(seeds):
            with mupkit.observe(records, width=width, seed=seed):
                train(width, seed=seed)


def fix(train, folder, seeds=1):
    """Fix `train(width, seed=)` as `mupkit fix` does a command, without the start of a Python."""

    def run_check(records, wrapper):
        files = [Path(word).parent for word in wrapper if word.endswith(".py")]
        under(next(iter(files), None), _observed, train, records, seeds)
        return judge_watched(load_records(records), ["width"]).report

    before = run_check(folder / BEFORE / "records", ())
    return fix_command(run_check, before, BASE, folder)


@functools.cache
def fixed(setup):
    """The folder of the decoder's file."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    result = fix(functools.partial(decoder.run, setup=setup), folder)
    assert (result.after.control.verdict, result.after.verdict) == ("fail", "pass"), result.after
    (folder / "mup_setup.py").write_text(result.text)
    return folder
