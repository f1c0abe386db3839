"""How long a deep model's page takes to open: `python -m benchmarks.page`.

It needs `chromium` on the PATH.
"""

import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from mupkit.cli.main import main

LAYERS, REPEATS = 48, 5
WINDOWS = {"laptop": (1366, 700), "tall screen": (1920, 2000), "phone": (390, 800)}
TIME_WHEN_DRAWN = """() => {
    const shown = [...document.querySelectorAll("figure")].filter(
        figure => figure.getBoundingClientRect().top < innerHeight);
    const isPainted = figure => Bokeh.index.roots.some(v => figure.contains(v.el) && v.is_idle);
    return shown.every(isPainted) && performance.now();
}"""


@contextmanager
def chromium() -> Iterator[Browser]:
    flags = ["--disable-gpu", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def seconds_to_open(browser: Browser, file: Path, width: int, height: int) -> float:
    """Return the time from navigation until every panel in the window is painted."""
    with browser.new_context(viewport={"width": width, "height": height}, offline=True) as context:
        page = context.new_page()
        page.goto(file.as_uri())
        while not (milliseconds := page.evaluate(TIME_WHEN_DRAWN)):
            page.wait_for_timeout(10)
        return float(milliseconds) / 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "coord_check.html")
        flags = ["--widths", "32", "64", "128", "--seeds", "2", "--out", folder]
        main(["check", "--layers", str(LAYERS), *flags])
        print(f"The page has {file.stat().st_size / 1e6:.1f} MB.")
        with chromium() as browser:
            for name, size in WINDOWS.items():
                times = [seconds_to_open(browser, file, *size) for _ in range(REPEATS)]
                print(f"{name}: {statistics.median(times):.2f} s, at most {max(times):.2f}")
