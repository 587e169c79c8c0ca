"""Chromium with the network off, for the tests of a study's page."""

import contextlib
import os
import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        assert not os.environ.get("QSWEEP_REQUIRE_BROWSER"), "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextlib.contextmanager
def opened(browser, path, view=""):
    """The page, which must neither complain in its console nor ask for any other file."""
    with browser.new_context(offline=True, viewport={"width": 1366, "height": 768}) as context:
        page, complaints = context.new_page(), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("request", lambda asked: asked.url.startswith("http") and complaints.append(asked))
        page.goto(f"{path.absolute().as_uri()}#{view}")
        page.wait_for_selector("tbody tr")
        yield page
        assert not complaints, complaints[:3]


def view_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def click_cell(page, column, size):
    """Click the diagram where its axes have these values."""
    box = page.locator("#diagram .nsewdrag").bounding_box()
    (left, right), (low, high) = page.evaluate(
        "['xaxis', 'yaxis'].map((axis) => document.getElementById('diagram').layout[axis].range)"
    )
    x = box["x"] + box["width"] * (column - left) / (right - left)
    y = box["y"] + box["height"] * (high - size) / (high - low)
    page.mouse.move(x, y)
    page.wait_for_selector("#diagram .hovertext")
    page.mouse.click(x, y)
