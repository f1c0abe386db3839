"""Write one record from the user's own loop."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mupkit.check.arguments import positive
from mupkit.check.record_files import save_record
from mupkit.check.records import RunRecord
from mupkit.check.watch.watcher import Watcher, is_first_rank
from mupkit.errors import MupkitError, diagnosing
from mupkit.util import files, limits


class _Observation(Watcher):
    folder: Path
    finished = False

    def finish(self, record: RunRecord) -> None:
        self.finished = True
        self.detach()
        if is_first_rank():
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
        # Hooks cannot see into compiled code.
        watcher.hooks.enter_context(torch.compiler.set_stance("force_eager"))
        watcher.attach()
        yield
    if not watcher.finished:
        if not (watcher.recording and watcher.recording.losses):
            raise MupkitError(
                "No optimizer took a step with a learning rate above zero inside mupkit.observe, "
                "after a backward pass of an nn.Module, so there is no record."
            )
        watcher.finish(watcher.record("exit"))
