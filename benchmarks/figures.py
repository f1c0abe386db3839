"""Redraw the checks that the docs show: `python -m benchmarks.figures`."""

import shutil
import tempfile

from mupkit.cli.main import main
from zoo import cases
from zoo.models import Dials, Transformer

CHECKS = {
    "coord_check": ["--widths", "64", "128", "256", "512"],
    "depth_check": ["--depths", "2", "4", "8", "16"],
}

if __name__ == "__main__":
    for name, flags in CHECKS.items():
        with tempfile.TemporaryDirectory() as folder:
            assert main(["check", *flags, "--out", folder]) == 0
            shutil.copy(f"{folder}/coord_check.png", f"plots/{name}.png")
    cases.check(Transformer, Dials(one_matrix_rate=0)).plot().savefig("plots/failed_check.png")
