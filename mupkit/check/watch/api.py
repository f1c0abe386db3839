"""Write one record from the user's own loop."""

import atexit
import json
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from mupkit.check.record_writer import save_record
from mupkit.check.records import RunRecord
from mupkit.check.watch.watcher import Watcher
from mupkit.errors import MupkitError, diagnosing
from mupkit.util import compat, files, limits, ranks
from mupkit.util.limits import positive


def _refuse_capture(*_: Any, **__: Any) -> None:
    raise MupkitError("mupkit.observe cannot see into a CUDA graph. Turn the loop's graphs off.")


class _Observation(Watcher):
    folder: Path
    finished = False

    def finish(self, record: RunRecord) -> None:
        self.finished = True
        self.detach()
        # The block may last for the whole run, and these hold copies of the model.
        self.training = None
        self.tensors.forget()
        if ranks.is_first():
            save_record(record, self.folder)


@contextmanager
def observe(
    folder: files.PathLike,
    width: int,
    *,
    depth: int | None = None,
    seed: int | None = None,
    steps: int = 4,
) -> Iterator[None]:
    """Watch the first steps of any training loop, and write a record for `mupkit check --records`.

    The loop is neither changed nor stopped. Once the record is written, every hook is gone.

    Args:
        folder: Where the record goes. Runs at other sizes and seeds may use the same one.
        width: The model's width.
        depth: The model's depth, for a check across depths.
        seed: Tells runs of one size apart. By default, the seed that torch was last given.
        steps: Training passes to record; t = 1 is the initialization.

    Returns:
        A context manager. Under a launcher, every rank enters it and the first one writes.

    Raises:
        MupkitError: If an argument is wrong, or the block takes no step that can be watched.

    Example:
        >>> import mupkit, os, torch
        >>> model = torch.nn.Linear(8, 64)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> with mupkit.observe("records", width=64, seed=0):
        ...     for x in torch.randn(5, 16, 8):
        ...         model(x).square().mean().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> os.listdir("records")
        ['width-64-seed-0.json']
    """
    if seed is not None and not hasattr(seed, "__index__"):
        raise MupkitError(f"seed must be an integer, not {seed!r}.")
    watcher = _Observation(
        width=positive(width, "width"),
        depth=None if depth is None else positive(depth, "depth"),
        seed=None if seed is None else operator.index(seed),
        steps=limits.at_most(limits.CHECK_STEPS, positive(steps, "steps"), "steps"),
        audit=True,
    )
    watcher.folder = files.prepare_folder(folder).absolute()
    with diagnosing(), watcher.hooks:
        watcher.hooks.enter_context(compat.running_eagerly())
        graphs = torch.cuda.CUDAGraph
        watcher.hooks.enter_context(compat.wrapping(graphs, "capture_begin", _refuse_capture))
        watcher.attach()
        yield
    if not watcher.finished:
        if (record := watcher.record_so_far("exit")) is None:
            raise MupkitError(
                "No weight was updated inside mupkit.observe, after a backward pass from the "
                "scalar loss of an nn.Module, so there is no record."
            )
        watcher.finish(record)


def observe_process(arguments: str) -> None:
    """Enter `observe`, whose arguments come as JSON, until the process ends."""
    block = ExitStack()
    block.enter_context(observe(**json.loads(arguments)))

    def leave() -> None:
        with suppress(MupkitError):  # a launcher imports torch too, and trains nothing
            block.close()

    atexit.register(leave)
