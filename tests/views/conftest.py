"""Headless Chromium for the report. No page may log an error or ask for another file."""

import contextlib
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        with contextlib.closing(driver.chromium.launch(executable_path=path)) as browser:
            yield browser


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(tab):
    problems, opened = [], []

    def is_own(url):
        return url.partition("#")[0] in opened or url.startswith("blob:")

    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error.stack),
        "request": lambda request: is_own(request.url) or problems.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)

    def visit(path, fragment="", size=(1440, 860)):
        tab.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        opened.append(path.as_uri())
        tab.goto("about:blank")
        tab.goto(f"{path.as_uri()}#{fragment}")
        tab.frames[-1].locator("main:not([hidden])").wait_for()  # It unpacks its data first.
        return tab

    yield visit
    tab.evaluate("0")  # Lets the last events arrive.
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert problems == []
