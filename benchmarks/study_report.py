"""The study's table and figure, from its runs and its sweep in the current folder."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mupkit.util import files

_RUN = ["target", "kind", "width", "lr"]


def _against_lr(axes: Axes, table: pd.DataFrame, title: str) -> None:
    sp = table[table["kind"] == "SP"]
    as_tuned = table[table["kind"].isin(["muP, carried", "muP, no rule", "muP, lr retuned"])]
    for rows, label in ((sp, "SP"), (as_tuned.sort_values("lr"), "muP, tuned constants")):
        if len(rows) < 2:
            continue
        axes.plot(rows["lr"], rows["mean"], "o-", ms=3, label=label)
        axes.fill_between(rows["lr"], rows["min"], rows["max"], alpha=0.15, lw=0)
    for row in table[~table["kind"].isin(["SP", "muP, lr retuned"])].itertuples():
        axes.plot(row.lr, row.mean, "*", ms=13, mec="k", label=row.kind)
    axes.set_xscale("log", base=2)
    axes.set(title=title, xlabel="learning rate")
    axes.legend(frameon=False, fontsize="small")


def _figure(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(15, 4.2), dpi=100, layout="constrained")
    widths, wide, big = figure.subplots(1, 3)
    carried = table[table["kind"] == "muP, carried"]
    widest = table[table["width"] == carried["width"].max()]
    widths.plot(carried["width"], carried["mean"], "o-", c="C1", label="muP, carried")
    widths.fill_between(carried["width"], carried["min"], carried["max"], color="C1", alpha=0.15)
    retuned = widest.query("target == 'wide' and kind == 'SP'")["mean"].min()
    widths.axhline(retuned, ls="--", label="SP, retuned at the widest")
    widths.set_xscale("log", base=2)
    widths.set(title="One setting at every width", xlabel="width", ylabel="validation loss")
    widths.legend(frameon=False)
    _against_lr(wide, widest[widest["target"] == "wide"], "16 times as wide")
    _against_lr(big, table[table["target"] == "big"], "Wider, deeper, longer and of a larger batch")
    return figure


def report(runs: pd.DataFrame) -> None:
    """Print the losses and the compute, and write runs.csv and study.png."""
    runs = runs.fillna({"loss": math.inf}).sort_values([*_RUN, "seed"])
    table = runs.groupby(_RUN)["loss"].agg(["mean", "min", "max", "count"]).reset_index()
    print(table.to_string(index=False))
    wide = runs[runs["target"] == "wide"]
    compute = {
        "The sweep": sum(pd.read_csv(path)["flops"].sum() for path in Path("tuned").glob("*.csv")),
        "One wide run": wide["flops"].max(),
        "SP's grid, one seed": wide.query("kind == 'SP'").groupby("lr")["flops"].mean().sum(),
    }
    for name, flops in compute.items():
        print(f"{name}: {flops / 1e12:.1f} TFLOP")
    files.write_files(".", {"runs.csv": files.to_csv(runs)})
    _figure(table).savefig("study.png")
