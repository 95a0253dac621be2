"""The chat page, in a real Chromium, against a real server whose model is a tiny one."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from specc.runtime import load
from specc.tools.bench.processes import openai_server
from support import tiny
from support.bundles import with_text

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=60_000)

KEY = "s3cret"
HOSTILE = (
    "<script>document.title='x'</script><img src=x onerror=alert(1)> &amp; "
    "[a](javascript:alert(1)) `<b>`"
)


@pytest.fixture(scope="module")
def drafted(bundles, tmp_path_factory):
    path = bundles("int8", "partly right", max_position_embeddings=8000)
    return with_text(path, tmp_path_factory.mktemp("page") / "b", stop_token_ids=[tiny.END_TOKEN])


@pytest.fixture(scope="module")
def url(drafted):
    with openai_server(drafted, "--api-key", KEY, "--no-access-log") as server:
        yield server.url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, url):
    """Each test also checks that nothing went wrong, and that nothing else was fetched."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line))
    own = (f"{url}/", f"{url}/v1/chat/completions")
    page.on("request", lambda request: request.url in own or faults.append(request))
    page.goto(url)
    set_up(page, key=KEY, temperature=0, limit=40)
    yield page
    page.close()
    assert not faults


def set_up(page, **settings):
    page.click("summary")
    for name, value in settings.items():
        page.fill(f"#{name}", str(value))
    page.click("summary")


def steer(page, **fields):
    """Adds fields to the page's requests, so that the real model writes what a test needs."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | fields),
    )


def ask(page, question="Hello"):
    with page.expect_request("**/completions") as sent:
        page.fill("#message", question)
        page.keyboard.press("Enter")
    expect(page.locator("#retry")).to_be_enabled()
    return sent.value.post_data_json


def made_to_write(page, text):
    set_up(page, limit=2000)
    steer(page, choice=[text])
    ask(page)
    return page.locator(".answer")


def test_markup_in_an_answer_or_a_question_stays_text(page):
    answer = made_to_write(page, HOSTILE)
    assert answer.text_content() == HOSTILE.replace("`", "")
    ask(page, HOSTILE)
    assert page.locator(".question").last.text_content() == HOSTILE
    assert page.title() == "specc"
    assert not page.locator("main :is(script, img, a, b)").count()


def test_markdown_is_rendered_and_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    text = (
        "## Title\nSome **bold `code`**, *soft*, 2 * 3 * 4 and snake_case_name [link](https://a.b/c)\n\n"
        "3. one\n   - inner\n\n4. two\n\n> quoted\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
        f"```py\n# **not bold**\n{'x' * 90}\n```\n{'y' * 90}\n{'> ' * 40}deep"
    )
    answer = made_to_write(page, text)
    expected = {
        "h2": ["Title"],
        "strong code": ["code"],
        "em": ["soft"],
        "a[href='https://a.b/c'][rel~=noopener]": ["link"],
        "ol[start='3'] > li > p": ["one", "two"],
        "ol ul li": ["inner"],
        "th, td": [" a ", " b ", " 1 ", " 2 "],
        "pre": [f"# **not bold**\n{'x' * 90}\n"],
    }
    assert {tag: answer.locator(tag).all_text_contents() for tag in expected} == expected
    assert answer.locator("blockquote").first.text_content() == "quoted"
    for part in ("html", "main"):
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth")


def test_figures_and_colours_are_those_of_the_runtime(page, drafted):
    steer(page, tree="2,2,1", ignore_eos=True)
    page.check("#colour")
    ask(page)
    stats = load(drafted).generate("Hello", max_tokens=40, tree="2,2,1", ignore_eos=True).stats
    figures = (
        rf"40 tokens · [\d.]+ tokens/s · {40 / stats.target_steps:.2f} tokens a step · cut off"
    )
    expect(page.locator(".speed")).to_have_text(re.compile(figures))
    won = stats.drafters["draft-0"].won
    expect(page.locator(".legend span")).to_have_text([f"draft-0: {won}", f"target: {40 - won}"])
    span = page.locator(".answer [data-drafter=draft-0]").first
    expect(span).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.uncheck("#colour")
    expect(span).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_colours_stay_in_place_after_characters_outside_the_basic_plane(page):
    drafting = {"offsets": [0, 2, 3], "winners": [None, "lookup", None], "steps": 2}
    choice = {"delta": {"content": "😀😀a b"}, "drafting": drafting}
    page.evaluate("c => { const l = new Lane($('log')); l.take(c); l.draw(); }", choice)
    assert page.locator(".answer [data-drafter=lookup]").all_text_contents() == ["a"]


def test_a_race_writes_the_same_sample_twice(page):
    set_up(page, temperature=0.9)
    steer(page, ignore_eos=True)
    page.check("#race")
    ask(page)
    expect(page.locator(".verdict")).to_have_text(re.compile(r"times as fast, with the same text"))
    expect(page.locator(".speed").last).to_contain_text("1.00 tokens a step")


def test_the_keyboard_alone_gives_the_key_stops_retries_and_goes_on(page):
    set_up(page, key="wrong", limit=7000, system="Be brief")
    steer(page, ignore_eos=True, tree="off")
    ask(page, "First")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_contain_text("stopped")

    set_up(page, limit=5)
    page.focus("#message")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".speed")).to_have_text(re.compile("^5 tokens.*cut off"))
    expect(page.locator("#message")).to_be_focused()
    roles = [message["role"] for message in ask(page, "Second")["messages"]]
    assert roles == ["system", "user", "assistant", "user"]
    page.click("#clear")
    assert len(ask(page)["messages"]) == 2


def test_a_refusal_is_shown_and_its_turn_is_left_out_of_the_next(page):
    ask(page, "x" * 9000)
    expect(page.locator("#status")).to_contain_text("the context holds 8,000 tokens")
    assert len(ask(page)["messages"]) == 1
