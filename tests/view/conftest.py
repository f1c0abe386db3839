"""A real headless browser, in which any request, script error or policy violation fails a test."""

import os
import shutil

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("MUPKIT_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("There is no chromium on PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def open_page(browser):
    contexts, problems = [], []

    def open_page(file, width=1280, height=800, **options):
        size = {"width": width, "height": height}
        contexts.append(browser.new_context(viewport=size, offline=True, **options))
        page = contexts[-1].new_page()
        page.on(
            "request",
            lambda r: r.url.startswith((file.as_uri(), "data:")) or problems.append(r.url),
        )
        page.on("console", lambda m: m.type in ("log", "info", "debug") or problems.append(m.text))
        page.on("pageerror", problems.append)
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
