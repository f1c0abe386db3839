"""Redraw the checks that the docs show: `python -m benchmarks.figures`.

The screenshot needs `chromium` on the PATH.
"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.page import chromium
from mupkit.cli.main import main
from zoo import cases
from zoo.models import Dials, Transformer

CHECKS = {
    "coord_check": ["--widths", "64", "128", "256", "512"],
    "depth_check": ["--depths", "2", "4", "8", "16"],
}


def screenshot(page_file: Path, picture: str) -> None:
    """The top of a failing check's page, with the curve at fault chosen."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 1080})
        page.goto(page_file.as_uri())
        panels = page.locator("#curves-width figure")
        expect(panels).to_have_class(["drawn"] * panels.count())
        page.get_by_label("At fault only").first.check()
        panels.last.press("ArrowUp")
        page.get_by_label("At fault only").first.uncheck()
        panels.last.focus()
        page.evaluate("document.activeElement.blur()")
        page.wait_for_timeout(500)
        page.screenshot(path=picture)


if __name__ == "__main__":
    for name, flags in CHECKS.items():
        with tempfile.TemporaryDirectory() as folder:
            assert main(["check", *flags, "--out", folder]) == 0
            shutil.copy(f"{folder}/coord_check.png", f"plots/{name}.png")
    with tempfile.TemporaryDirectory() as folder:
        cases.check(Transformer, Dials(one_matrix_rate=0, lr=8e-3)).save(folder)
        shutil.copy(f"{folder}/coord_check.png", "plots/failed_check.png")
        screenshot(Path(folder, "coord_check.html"), "plots/html_report.png")
