"""The page, as a real browser builds it."""

import html
import os
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner

from specc.runtime import load
from specc.tools.cli.program import cli
from support import tiny
from support.browsers import BROWSERS, launched, serious_faults
from support.bundles import with_text

PROMPT = "</p><script>document.title='x'</script><img src=x onerror=alert(1)> &amp; {{ 7*7 }}"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_shows_the_answer_and_its_trees_and_keeps_markup_as_text(bundle, tmp_path):
    page = tmp_path / "trace.html"
    arguments = ["--max-tokens", "60", "--tree", "2,2,1", "--trace", str(page)]
    assert CliRunner().invoke(cli, ["generate", str(bundle), PROMPT, *arguments]).exit_code == 0
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}/profile"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    def text_of(name):
        inner = re.search(f'<p class="{name}"[^>]*>(.*?)</p>', dom, re.DOTALL)[1]
        return html.unescape(re.sub("<[^>]*>", "", inner))

    def visible(text):
        return "".join(filter(str.isprintable, text))

    result = load(bundle).generate(PROMPT, max_tokens=60, tree="2,2,1")
    assert text_of("prompt") == PROMPT
    assert visible(text_of("answer")) == visible(result.text)
    assert "<title>specc trace</title>" in dom
    assert not re.search("<(script|img|link)", dom)
    assert '<a class="from-draft-0"' in dom
    steps = result.stats.target_steps
    assert dom.count('<section class="step"') == steps
    assert dom.count('class="node accepted"') == 60 + steps  # each step shows its root again
    assert dom.count('class="node') == result.stats.drafted_nodes + 2 * steps


@pytest.mark.parametrize("browser", BROWSERS)
def test_split_characters_are_readable_and_so_are_rejected_nodes(bundle, tmp_path, browser):
    ending = with_text(bundle, tmp_path / "bundle", stop_token_ids=[tiny.END_TOKEN])
    path, text = tmp_path / "trace.html", "你好😀"
    arguments = ["--regex", f"({text}|再见){{3}}[a-z]{{9}}", "--tree", "2,1", "--trace", str(path)]
    assert CliRunner().invoke(cli, ["generate", str(ending), "Hi", *arguments]).exit_code == 0
    with launched(browser) as new_context:
        (page := new_context().new_page()).goto(path.as_uri())
        shown = page.text_content("body")
        accepted = page.locator(".node.accepted:not(:first-of-type) > span").all_text_contents()
        assert re.sub(r"\\x..|</s>", "", "".join(accepted)) == page.text_content(".answer")
        assert "\N{REPLACEMENT CHARACTER}" not in shown and "shown twice" in shown
        assert page.locator(".node:not(.accepted)").count() and not serious_faults(page)
