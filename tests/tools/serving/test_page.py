"""The chat page in real browsers, against a real server. Its model is tiny, or follows a script."""

import re
from base64 import b64encode
from contextlib import ExitStack, closing
from io import BytesIO

import pytest
from playwright.sync_api import expect

from specc.runtime import load
from specc.runtime.limits import MAX_IMAGE_BYTES, MAX_IMAGES
from support import tiny
from support.browsers import BROWSERS, launched, serious_faults
from support.bundles import with_text
from support.pictures import data_url, picture, png
from support.services.openai_server import script, serving
from support.services.wire import Wire

expect.set_options(timeout=30_000)

HOSTILE = (
    "<script>document.title='x'</script><img src=x onerror=alert(1)> &amp; "
    "[a](javascript:alert(1)) ![b](/b.png) `<b>`"
)
LONG = "".join(f"Line {number} of it.\n\n" for number in range(40))
RICH = (
    "## Title\nSome **bold `code`** and a [link](https://a.b/c_(d))\n\n"
    "3. one\n   - inner\n\n7. two\n   ```py\n   if a:\n       b\n   ```\n\n> quoted\n\n"
    f"|a|b|c|\n|-|-|-|\n|1||3|\n\n```\n# **not bold**\n{'x' * 90}\n```\n{'y' * 90}"
)


@pytest.fixture(scope="module", params=BROWSERS)
def new_context(request):
    with launched(request.param) as opener:
        yield opener


@pytest.fixture(scope="module")
def drafted(bundles, tmp_path_factory):
    path = bundles("int8", "partly right", max_position_embeddings=8000)
    return with_text(path, tmp_path_factory.mktemp("page") / "b", stop_token_ids=[tiny.END_TOKEN])


@pytest.fixture
def opened(new_context, thinker):
    """opened() gives a page with its `server` and `wire`. It may fetch nothing from elsewhere."""
    faults = []

    def open_page(bundle=thinker, **settings):
        server = held.enter_context(serving(bundle, **settings))
        held.callback(lambda: hasattr(server, "go_on") and server.go_on.release(99))
        wire = held.enter_context(closing(Wire(server.url)))
        page = held.enter_context(new_context()).new_page()
        own = [
            f"{wire.url}/{route}"
            for route in ("", "tokenize", "page/markdown", "v1/chat/completions")
        ]
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url in own or r.url.startswith("data:") or faults.append(r))
        page.goto(wire.url)
        page.server, page.wire = server, wire
        return page

    with ExitStack() as held:
        yield open_page
    assert not faults


@pytest.fixture
def page(opened):
    return opened()


def set_up(page, **settings):
    page.click("#settings summary")
    for name, value in settings.items():
        page.press(f"#{name}", "Control+a")  # In Firefox, `fill` adds to a number.
        page.keyboard.type(str(value))
    page.click("#settings summary")


def begin(page, question="Hello"):
    page.fill("#message", question)
    page.keyboard.press("Enter")


def finished(page):
    page.wait_for_selector("#retry:not([hidden])")
    expect(page.locator("#status")).not_to_have_text("Writing…")


def ask(page, question="Hello", answer=None):
    if answer is not None:
        script(page.server, answer)
    begin(page, question)
    finished(page)


def pasted(page):
    expect(page.locator("#status")).to_have_text("Copied.")
    page.fill("#message", "")
    page.keyboard.press("Control+v")
    return page.input_value("#message")


def is_in_view(page, selector):
    box, log = page.locator(selector).last.bounding_box(), page.locator("#log").bounding_box()
    return log["y"] < box["y"] + box["height"] <= log["y"] + log["height"] + 1


def test_an_answer_keeps_its_characters_and_can_be_seen_and_copied_raw(page):
    literal = r"2**3 + 4**2, (a+b)*(c+d)*(e+f), \\server\share, \( x^2 \)"
    ask(page, answer=(text := f"{literal} **b**"))
    expect(page.locator(".answer")).to_have_text(f"{literal} b")
    page.click("[data-action=raw]")
    expect(page.locator(".answer")).to_have_text(text)
    page.click("[data-action=copy]")
    assert pasted(page) == text


def test_markup_in_an_answer_or_a_question_stays_text(page):
    ask(page, HOSTILE, answer=HOSTILE)
    for _ in ("as written", "as saved"):
        expect(page.locator(".answer")).to_have_text(HOSTILE.replace("`", ""))
        assert page.text_content(".question") == HOSTILE and page.title() == "specc"
        assert not page.locator("main :is(script, img, a, b)").count()
        page.reload()


def test_commonmark_is_rendered_and_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    ask(page, answer=RICH)
    expect(answer := page.locator(".answer")).to_contain_text("y" * 90)
    expected = {
        "h2": ["Title"],
        "strong code": ["code"],
        "a[href='https://a.b/c_(d)'][rel~=noopener]": ["link"],
        "li[value='3'] ul li": ["inner"],
        "li[value='7'] pre": ["if a:\n    b"],
        "blockquote": ["quoted"],
        "th, td": ["a", "b", "c", "1", "", "3"],
        ":scope > .code pre": [f"# **not bold**\n{'x' * 90}"],
    }
    assert {tag: answer.locator(tag).all_text_contents() for tag in expected} == expected
    for part in ("html", "main"):
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_message_to_a_server_that_is_down_is_marked_and_sent_with_the_next(page):
    page.wire.cut()
    ask(page, "First", answer="Yes.")
    expect(page.locator("article .error")).to_contain_text(
        "Not answered: the server cannot be reached"
    )
    page.wire.is_up = True
    ask(page, "Second")
    assert re.search("First.*Second", page.server.prompts[-1], re.DOTALL)


def test_a_retry_keeps_the_old_answer_until_there_is_a_new_one(page):
    ask(page, answer="Old.")
    page.wire.cut()
    page.click("#retry")
    expect(page.locator("article .error")).to_contain_text("No new answer")
    page.wire.is_up = True
    script(page.server, "Newer.", pause_at=3)
    page.click("#retry")
    expect(page.locator(".answer")).to_have_text("New")
    page.wire.cut()
    expect(page.locator(".answer")).to_have_text("Old.")
    page.wire.is_up = True
    page.server.go_on.release(2)
    page.click("#retry")
    expect(page.locator(".answer")).to_have_text("Newer.")
    expect(page.locator("article .error")).to_have_count(0)


def test_a_double_click_gives_one_answer_and_enter_meanwhile_sends_after_it(page):
    script(page.server, "Yes, sure.", pause_at=3)
    page.fill("#message", "First")
    page.dblclick("#send")
    expect(page.locator(".answer")).to_have_text("Yes")
    begin(page, "Second")
    expect(page.locator("#status")).to_contain_text("will be sent when this answer ends")
    page.server.go_on.release(2)
    expect(page.locator(".answer")).to_have_text(["Yes, sure."] * 2)
    assert len(page.server.prompts) == 2 and page.input_value("#message") == ""


def test_a_full_context_leaves_out_the_oldest_turns_and_returns_an_overlong_paste(opened):
    page = opened(tokens=256)
    for letter in "abc":
        ask(page, letter * 50, answer="Yes.")
    expect(
        page.locator("article .note").filter(has_text="did not see the first 1 turn of")
    ).to_be_visible()
    assert [letter * 50 in page.server.prompts[-1] for letter in "abc"] == [False, True, True]
    ask(page, "x" * 300)
    expect(page.locator("#status")).to_contain_text("back in the box")
    expect(page.locator("article")).to_have_count(3)
    assert page.input_value("#message") == "x" * 300
    ask(page, "Hi", answer="z" * 300)
    expect(page.locator(".speed").last).to_contain_text("cut off because the context is full")
    set_up(page, limit=1.4)
    ask(page)
    expect(page.locator(".speed").last).to_have_text(re.compile("^1 token · .*“Most tokens”"))


def test_the_keyboard_alone_gives_the_key_stops_and_retries(opened):
    page = opened(api_key="s3cret")
    script(page.server, "Yes, sure.", pause_at=3)
    ask(page)
    expect(page.locator("article .error")).to_contain_text("needs an API key")
    page.keyboard.type("wrong\n")
    expect(page.locator("article .error")).to_contain_text("refused the API key")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("s3cret\n")
    expect(page.locator(".answer")).to_have_text("Yes")
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_contain_text("stopped")
    page.server.go_on.release(2)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_have_text("Yes, sure.")


def test_an_answer_whose_server_dies_stays_marked(page):
    script(page.server, "Half of it.", pause_at=4)
    begin(page)
    expect(page.locator(".answer")).to_have_text("Half")
    page.wire.cut()
    expect(page.locator("article .error")).to_have_text(re.compile("^Broken off.*press Retry"))
    page.wire.is_up = True
    page.server.go_on.release(2)
    ask(page, "Go on")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Half", "Half of it."])
    expect(page.locator(".speed").first).to_contain_text("broken off")


def test_a_reload_keeps_the_chat_the_draft_and_the_settings_until_they_are_cleared(page):
    set_up(page, system="Be brief", limit=77)
    page.check("#colour")
    script(page.server, "**Half** of it.", pause_at=8)
    begin(page)
    expect(page.locator(".answer strong")).to_have_text("Half")
    page.fill("#message", "A draft")
    page.reload()
    expect(page.locator(".answer strong")).to_have_text("Half")
    expect(page.locator(".speed")).to_contain_text("broken off")

    def fields():
        return [
            *(page.input_value(f"#{name}") for name in ("message", "system", "limit")),
            page.is_checked("#colour"),
        ]

    assert fields() == ["A draft", "Be brief", "77", True]
    page.click("#settings summary")
    page.click("#forget")
    page.reload()
    assert fields() == ["", "", "1024", False] and not page.locator("article").count()
    assert not re.search("Hello|Half|draft|brief", page.evaluate("JSON.stringify(localStorage)"))


def test_two_tabs_lose_none_of_each_others_turns(page):
    (other := page.context.new_page()).goto(page.url)
    other.server = page.server
    ask(other, "First", answer="Yes.")
    page.bring_to_front()
    expect(page.locator(".question")).to_have_text(["First"])
    ask(page, "Second")
    other.bring_to_front()
    expect(other.locator(".question")).to_have_text(["First", "Second"])
    other.click("#clear")
    page.bring_to_front()
    expect(page.locator(".question")).to_have_count(0)


def test_a_selection_holds_while_the_answer_streams_and_code_can_be_copied(page):
    script(page.server, "So:\n```\none two three\nfour\n```\nDone.", pause_at=15)
    begin(page)
    expect(page.locator("pre")).to_have_text("one two")
    box = page.locator("pre code").bounding_box()
    page.mouse.move(box["x"] + 1, middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 7, middle, steps=3)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()") == "one"
    page.server.go_on.release()
    expect(page.locator(".answer")).to_contain_text("Done.")
    assert page.evaluate("getSelection().toString()") == "one"
    page.click("[data-action=copy-code]")
    assert pasted(page) == "one two three\nfour"


@pytest.mark.parametrize("width", [320, 1000])
def test_the_view_follows_a_race_unless_the_user_scrolls_away(page, width):
    page.set_viewport_size({"width": width, "height": 500})
    ask(page, answer=LONG)
    page.check("#race")
    script(page.server, LONG, pause_at=60)
    begin(page, "Again")
    for _ in ("with trees", "without"):
        expect(page.locator("[aria-busy=true] .answer")).to_have_text(LONG[:60].replace("\n", ""))
        assert is_in_view(page, "[aria-busy=true] .answer")
        busy = page.get_attribute("[aria-busy=true]", "data-lane")
        page.server.go_on.release()
        expect(page.locator(f"[data-lane='{busy}'][aria-busy=true]")).to_have_count(0)
    expect(page.locator(".answer").last).to_contain_text("Line 39 of it.")
    assert is_in_view(page, ".verdict")

    page.uncheck("#race")
    begin(page, "Once more")
    expect(page.locator("[aria-busy=true] .answer")).to_have_text(LONG[:60].replace("\n", ""))
    page.locator("#log").evaluate(
        "log => new Promise((done) => { log.addEventListener('scroll', done); log.scrollTop = 0; })"
    )
    page.server.go_on.release()
    expect(page.locator(".answer").last).to_contain_text("Line 39 of it.")
    assert page.locator("#log").evaluate("log => log.scrollTop") == 0


def steer(page, **fields):
    """Adds options to the server's own, so that the real model does what a test needs."""
    page.server.runtime.defaults = fields


def test_figures_colours_and_the_legend_are_those_of_the_runtime(opened, drafted):
    steer(page := opened(drafted), tree="2,2,1", ignore_eos=True)
    set_up(page, temperature=0, limit=40)
    page.check("#colour")
    ask(page)
    stats = load(drafted).generate("Hello", max_tokens=40, tree="2,2,1", ignore_eos=True).stats
    figures = (
        rf"40 tokens · [\d.]+ tokens/s · {40 / stats.target_steps:.2f} tokens a step · cut off"
    )
    expect(page.locator(".speed")).to_have_text(re.compile(figures))
    won = stats.drafters["draft-0"].won
    expect(page.locator(".legend p")).to_contain_text(f"Of 40 tokens, {won} came from guesses")
    labels = [f"{won} guessed by a small draft model", f"{40 - won} written by the model itself"]
    expect(page.locator(".legend li")).to_have_text(labels)
    span = page.locator(".answer [data-drafter=draft-0]").first
    expect(span).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.uncheck("#colour")
    expect(span).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_a_race_writes_the_same_sample_twice(opened, drafted):
    steer(page := opened(drafted), ignore_eos=True)
    set_up(page, temperature=0.9, limit=40)
    page.check("#race")
    ask(page)
    expect(page.locator(".verdict")).to_contain_text("times as fast, with the same text")
    expect(page.locator(".speed").last).to_contain_text("1.00 tokens a step")


def test_a_race_says_when_it_is_too_short_and_when_it_has_copied(page):
    steer(page, tree="1,1,1,1")
    page.check("#race")
    ask(page, answer="Paris.")
    expect(page.locator(".verdict")).to_contain_text("Too short to time")
    ask(page, f"Repeat this: {LONG[:100]}", answer=LONG[:100])
    expect(page.locator(".verdict").last).to_have_text(
        re.compile("as fast.*were copied from this chat")
    )


def test_thinking_is_folded_and_the_colours_after_it_stay_in_place(page):
    steer(page, tree="1,1,1,1")
    ask(page, "Say QRSTU", answer="<think>Hm é.</think>\n\n😀 **vw** QRSTU")
    expect(page.locator(".answer")).to_have_text("😀 vw QRSTU")
    assert (
        "".join(page.locator(".answer [data-drafter=lookup]").all_text_contents()).replace(" ", "")
        == "RSTU"
    )
    expect(page.locator(".thinking p")).to_be_hidden()
    page.click(".thinking summary")
    expect(page.locator(".thinking p")).to_have_text("Hm é.")
    assert (
        page.locator(".thinking").bounding_box()["y"] < page.locator(".answer").bounding_box()["y"]
    )


@pytest.mark.parametrize("new_context", ["chromium"], indirect=True)
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_an_accessibility_checker_finds_nothing_serious(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 500, "height": 3000})  # It skips what is scrolled away.
    steer(page, tree="1,1,1,1")
    page.check("#colour")
    page.check("#race")
    ask(page, RICH, answer=f"<think>Hm.</think>{RICH}")
    page.wire.cut()
    ask(page)
    for summary in page.locator("summary").all():
        summary.click()
    assert not serious_faults(page)


def attach(page, how, **files):
    """Gives the page PNG files, as a `paste`, a `drop` or the file dialog's `change` does."""
    page.evaluate(
        """([how, files]) => {
          const data = new DataTransfer(), event = new Event(how, { bubbles: true });
          for (const [name, content] of Object.entries(files)) {
            const bytes = typeof content === "number"
              ? new Uint8Array(content) : Uint8Array.from(atob(content), (c) => c.charCodeAt(0));
            data.items.add(new File([bytes], name, { type: "image/png" }));
          }
          const target = document.getElementById(how === "change" ? "files" : "message");
          if (how === "change") target.files = data.files;
          target.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
        }""",
        [how, {n: c if isinstance(c, int) else b64encode(c).decode() for n, c in files.items()}],
    )


@pytest.fixture
def seeing(opened, seeing_bundle):
    """Its server keeps the `chats` that it has encoded."""
    page = opened(seeing_bundle)
    page.chats, encode = [], page.server.runtime.encode
    page.server.runtime.encode = lambda chats, *rest: (
        page.chats.extend(chats) or encode(chats, *rest)
    )
    set_up(page, limit=4)
    return page


def sent_images(page):
    """The URLs in each user message of the latest chat."""
    contents = [message["content"] for message in page.chats[-1] if message["role"] == "user"]
    return [[p["image_url"]["url"] for p in parts if "image_url" in p] for parts in contents]


def test_images_are_pasted_dropped_chosen_removed_and_kept_over_a_reload(seeing):
    page, (one, two) = seeing, (png(40, 24, seed) for seed in range(2))
    large = png(24, 40) + bytes(6 << 20)  # It would not fit localStorage.
    attach(page, "paste", one=one)
    attach(page, "drop", two=two)
    attach(page, "change", large=large)
    expect(page.locator("#status")).to_have_text("3 images attached.")
    page.get_by_role("button", name="Remove two").click()
    expect(page.locator("#attached img")).to_have_count(2)
    page.reload()
    ask(page, "What?")
    assert sent_images(page) == [urls := [data_url(one), data_url(large)]]
    expect(page.locator("#attached")).to_be_hidden()
    page.reload()
    for name, width in (("one", 40), ("large", 24)):
        expect(page.locator(f"article img[alt={name}]")).to_have_js_property("naturalWidth", width)
    attach(page, "paste", two=two)
    ask(page, "")
    expect(page.locator(".speed")).to_have_count(2)
    assert sent_images(page) == [urls, [data_url(two)]]
    assert "base64" not in page.evaluate("JSON.stringify(localStorage)")
    page.click("#clear")
    assert page.evaluate("imageStore.transact('readonly', (store) => store.count())") == 0


def test_an_image_that_cannot_be_sent_says_why_and_fails_no_later_turn(seeing):
    page, status, good = seeing, seeing.locator("#status"), png(40, 24)
    attach(page, "drop", text=b"some text")
    expect(status).to_have_text("text is not attached: it cannot be read as an image.")
    attach(page, "drop", huge=MAX_IMAGE_BYTES + 1)
    expect(status).to_have_text("huge is not attached: it is larger than 20 MiB.")
    picture(40, 24).save(icon := BytesIO(), "ICO")  # A browser reads it, and the server does not.
    attach(page, "drop", icon=icon.getvalue())
    ask(page, "What?")
    expect(status).to_contain_text("Your message is back in the box. The server refused it")
    page.get_by_role("button", name="Remove icon").click()
    page.keyboard.press("Enter")
    expect(page.locator(".speed")).to_contain_text("token")
    attach(page, "drop", **{f"p{number}": good for number in range(MAX_IMAGES + 1)})
    expect(status).to_contain_text(f"p{MAX_IMAGES} is not attached: a message takes at most")


def test_an_image_that_the_browser_has_lost_is_marked_and_left_out(seeing):
    attach(page := seeing, "paste", one=png(40, 24))
    ask(page)
    expect(page.locator(".speed")).to_contain_text("token")
    page.evaluate("imageStore.keepOnly([])")
    page.reload()
    expect(page.locator("article .images")).to_contain_text("one is left out")
    ask(page)
    assert sent_images(page) == [[], []]


def test_the_page_of_a_text_only_model_takes_no_image(page):
    expect(page.locator("#attach")).to_be_hidden()
    attach(page, "paste", one=png(40, 24))
    expect(page.locator("#status")).to_contain_text("this model cannot see images")


@pytest.mark.parametrize("new_context", ["chromium"], indirect=True)
def test_the_keyboard_attaches_an_image_and_the_page_stays_accessible_on_a_phone(seeing):
    (page := seeing).set_viewport_size({"width": 320, "height": 900})
    for is_sent in (True, False):
        with page.expect_file_chooser() as dialog:
            page.press("#attach", "Enter")
        dialog.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png(40, 24)})
        expect(page.locator("#attached img")).to_be_visible()
        if is_sent:
            ask(page)
    assert not serious_faults(page)
    assert page.locator("html").evaluate("node => node.scrollWidth <= node.clientWidth")
