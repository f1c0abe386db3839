"""Speed and memory, side by side: `python -m benchmarks.speed [PART ...]`."""

import json
import os
import statistics
import struct
import sys
import tempfile
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from xopen import xopen

import mupkit
from benchmarks.timing import clock, isolated
from mupkit.engines.batches import default_loss, place
from mupkit.engines.world import local_device
from mupkit.proxy.data.corpus import load_corpus
from zoo.builtin import neox, text_batches
from zoo.plain import NanoGPT

BUILDS = 8
WARM_UP = 4


def _step_ratios(build: Callable[[int], Any], compiled: bool) -> list[float]:
    """The step times of a hooked, a folded and a second plain model, over the plain model's."""
    torch.compiler.reset()
    patched = [mupkit.parametrize(build, 512, 64, fold=fold) for fold in (False, True)]
    models = [model.to(local_device()) for model in (build(512), *patched, build(512))]
    optimizers = [
        mupkit.make_optimizer(model, "adamw", 1e-5)
        if model in patched
        else torch.optim.AdamW(model.parameters(), 1e-5)
        for model in models
    ]
    models = [torch.compile(model, fullgraph=True) if compiled else model for model in models]
    batch = place(text_batches(16)[0], local_device())
    rows, orders = [], list(permutations(range(4)))
    for order in orders[:WARM_UP] + orders:
        seconds = {}
        for index in order:
            began = clock()
            optimizers[index].zero_grad()
            default_loss(models[index], batch).backward()
            optimizers[index].step()
            seconds[index] = clock() - began
        rows.append([seconds[index] / seconds[0] for index in (1, 2, 3)])
    return [statistics.median(column) for column in zip(*rows[WARM_UP:], strict=True)]


def step() -> None:
    """Where its weights land in memory moves a model's speed, so each is built several times."""
    for name, build in (("built-in", neox()), ("nanoGPT", NanoGPT)):
        for mode in ("eager", "compiled"):
            builds = [_step_ratios(build, mode == "compiled") for _ in range(BUILDS)]
            hooked, folded, twin = (
                f"{statistics.mean(c) - 1:+.1%} ± {statistics.stdev(c) / BUILDS**0.5:.1%}"
                for c in zip(*builds, strict=True)
            )
            print(f"{name}, {mode}: hooked {hooked}; folded {folded}; a plain twin {twin}")


def scaled_step() -> None:
    """What the scaled step adds to each update, which is too little for `step` to resolve."""
    batch = place(text_batches(16)[0], local_device())
    for kernel in ("fused", "foreach"):
        model = mupkit.parametrize(neox(), 512, 64).to(local_device())
        scaled = mupkit.make_optimizer(model, "adamw", 1e-5, **{kernel: True})
        plain = torch.optim.AdamW(model.parameters(), 1e-5, **{kernel: True})

        def train(model: Any = model, optimizer: Any = scaled) -> None:
            default_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        first, *others = (_seconds(train) for _ in range(20))
        whole = statistics.median(others)
        # With no gradient, all that is left of a step is its work on the groups.
        pairs = [(_seconds(scaled.step), _seconds(plain.step)) for _ in range(2000)]
        added = statistics.median(ours - theirs for ours, theirs in pairs)
        print(
            f"{kernel}: {added * 1e6:.0f} us more, {added / whole:.2%} of a training step of "
            f"{whole * 1e3:.0f} ms; the first, guarded step takes {first * 1e3:.0f} ms"
        )


def _seconds(job: Callable[[], Any]) -> float:
    began = clock()
    job()
    return clock() - began


def small_check(layers: int, steps: int, seeds: int) -> None:
    mupkit.coord_check(
        lambda width: mupkit.parametrize(neox(num_layers=layers), width, 32),
        [32, 64, 128],
        data=text_batches(),
        optimizer=mupkit.make_optimizer,
        steps=steps,
        seeds=seeds,
    )


def scaling() -> None:
    base = isolated(small_check, 2, 4, 2)
    for name, sizes in {"layers": (20, 4, 2), "steps": (2, 40, 2), "seeds": (2, 4, 20)}.items():
        seconds, memory = isolated(small_check, *sizes)
        print(f"10 x {name}: {seconds / base[0]:.1f} x time, {memory / base[1]:.2f} x memory")


def read_tokens(size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/a.bin", "wb") as file:
            file.truncate(size)  # sparse, so it needs no disk
        halves = struct.pack("<4i4q", *[size // 8] * 4, *range(0, size, size // 4))
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 4, 0)
        Path(folder, "a.idx").write_bytes(header + halves)
        tokens = load_corpus(f"{folder}/a")
        for index in range(1000):
            tokens.windows(8, 64, 256, index)


def write_text(path: Path, megabytes: int) -> None:
    lines = [f"{number} squared is {number**2}. " * 40 for number in range(10_000, 11_000)]
    if path.suffix == ".parquet":
        pd.DataFrame({"text": lines * megabytes}).to_parquet(path, use_dictionary=False)
        return
    with xopen(path, "wt", compresslevel=1, threads=0) as file:
        if ".json" in path.suffixes:
            json.dump([{"text": line} for line in lines] * megabytes, file)
        else:
            file.writelines(json.dumps({"text": line}) + "\n" for line in lines * megabytes)


def read_text(path: Path) -> None:
    os.environ["MUPKIT_CACHE"] = str(path.parent / "cache")
    load_corpus(str(path)).windows(8, 64, 256, 0)


def corpus() -> None:
    for name in ("a.jsonl.zst", "a.json.gz", "a.parquet"):
        figures = []
        for megabytes in (10, 1000):
            with tempfile.TemporaryDirectory() as folder:
                isolated(write_text, Path(folder, name), megabytes)
                (first, memory), (again, _) = (
                    isolated(read_text, Path(folder, name)) for _ in range(2)
                )
            figures.append(f"{memory:.0f} MB, {first:.1f} s and then {again:.2f} s")
        print(f"{name}, 10 MB of text: {figures[0]}; 1 GB: {figures[1]}")
    small, large = (isolated(read_tokens, size)[1] for size in (10**6, 10**10))
    print(f"1,000 batches from 1 MB: {small:.0f} MB; from 10 GB: {large:.0f} MB")


if __name__ == "__main__":
    parts = {"step": step, "scaled_step": scaled_step, "scaling": scaling, "corpus": corpus}
    for part in sys.argv[1:] or parts:
        parts[part]()
