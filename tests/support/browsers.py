"""Debian's Chromium and Firefox, and an accessibility checker."""

import shutil
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

BROWSERS = ["chromium", "firefox-esr"]


@contextmanager
def launched(name):
    """Yields a function that opens a context, which has a storage of its own."""
    if not (program := shutil.which(name)):
        pytest.skip(f"needs {name} on PATH")
    with sync_playwright() as playwright:
        if name == "chromium":
            yield playwright.chromium.launch(executable_path=program).new_context
        else:
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=program
            ).new_context


def serious_faults(page):
    found = Axe().run(page).response["violations"]
    return [
        (fault["id"], [node["html"][:100] for node in fault["nodes"][:3]])
        for fault in found
        if fault["impact"] in ("serious", "critical")
    ]
