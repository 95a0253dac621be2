"""Debian's Chromium and Firefox, and an accessibility checker."""

import shutil
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

BROWSERS = ["chromium", "firefox-esr"]
# Firefox's own protocol cannot pretend to have other preferences.
_AS_IT_IS = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")


@contextmanager
def launched(name):
    """Yields a function that opens a context, which has a storage of its own."""
    if not (program := shutil.which(name)):
        pytest.skip(f"needs {name} on PATH")
    with sync_playwright() as playwright:
        if name == "chromium":
            yield playwright.chromium.launch(executable_path=program).new_context
        else:
            firefox = playwright.firefox.launch(channel="moz-firefox", executable_path=program)
            yield lambda: firefox.new_context(**_AS_IT_IS)


def serious_faults(page):
    found = Axe().run(page).response["violations"]
    return [
        (fault["id"], [node["html"][:100] for node in fault["nodes"][:3]])
        for fault in found
        if fault["impact"] in ("serious", "critical")
    ]
