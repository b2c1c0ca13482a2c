"""The page in Chromium. `make test-page` runs this where there is only the loopback."""

import json
import re
import shutil
import socket
import threading

import pytest
import uvicorn
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright
from starlette.responses import PlainTextResponse

from support.puppet import Puppet
from support.server import wait_until
from support.syntaxes import FAMILIES

KEY, PREFIX = "test-key", "/upstream/tiny"
# A name other than localhost makes it plain HTTP from another machine, as far as a browser knows.
FAR = "far.test"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True},
}
CODE = 'def greet(name):\n\n\treturn f"<b>{name}</b> & é 🙂"  # ' + "wide " * 30
COUNTING = " ".join(map(str, range(300)))
expect.set_options(timeout=30_000)


class Stage(Puppet):
    """A puppet behind a proxy's prefix, which can pause in mid-answer, go away and come back."""

    def __init__(self, folder):
        super().__init__(folder, api_key=KEY)
        self.port, self.passes, self.sent, self._rounds = 0, 0, bytearray(), None

    def forward(self, feeds):
        if rounds := self._rounds:
            rounds.acquire()
        self.passes += 1
        return super().forward(feeds)

    def allow(self, passes):
        """Lets so many more passes run, or with None all."""
        if passes is None:
            held, self._rounds = self._rounds, None
            return held and held.release()
        self._rounds = self._rounds or threading.Semaphore(0)
        return self._rounds.release(passes)

    def metric(self, name):
        text = self.http.get("/metrics", headers={"x-api-key": KEY}).text
        return float(found[1]) if (found := re.search(rf"^{name} (\S+)$", text, re.M)) else 0

    async def _proxy(self, scope, receive, send):
        if not scope["path"].startswith(f"{PREFIX}/"):
            return await PlainTextResponse("", 404)(scope, receive, send)

        async def relay(message):
            self.sent += message.get("body", b"")
            await send(message)

        inner = scope | {"path": scope["path"].removeprefix(PREFIX)}
        return await self.http.app(inner, receive, relay)

    def start(self):
        options = {"interface": "asgi3", "lifespan": "off", "ws": "none", "log_level": "warning"}
        self._server = uvicorn.Server(uvicorn.Config(self._proxy, **options))
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        wait_until(lambda: self._server.started)

    def vanish(self):
        """Its connections end without a last word, as those of a process that is killed."""
        for each in list(self._server.server_state.connections):
            each.loop.call_soon_threadsafe(each.transport.abort)
        self._server.should_exit = True
        self._thread.join()


class Tab:
    def __init__(self, page, stage):
        self.page, self.stage, self.turn = page, stage, page.locator("article").last
        self.answer, self.message = self.turn.locator(".answer"), page.get_by_label("Message")

    def open(self, host=FAR, key=KEY):
        self.page.goto(f"http://{host}:{self.stage.port}{PREFIX}/")
        self.enter_key(key)
        return self

    def enter_key(self, key):
        self.page.get_by_label("API key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def ask(self, script, question="Hi"):
        self.stage.scripts.append(script)
        self.message.fill(question)
        self.press("Send")

    def hear(self, script, question="Hi"):
        self.ask(script, question)
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def pasted(self):
        self.message.fill("")
        self.message.press("Control+V")
        return self.message.input_value()


@pytest.fixture(scope="module")
def browser():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    program = shutil.which("chromium")
    assert program, "Install chromium."
    with sync_playwright() as driver:
        names = f"--host-resolver-rules=MAP {FAR} 127.0.0.1"
        yield driver.chromium.launch(executable_path=program, args=[names, "--no-proxy-server"])


@pytest.fixture(scope="module")
def stage(checkpoint, exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    shutil.copytree(exported(checkpoint(max_position_embeddings=2048)), folder, dirs_exist_ok=True)
    FAMILIES["Hermes"].pretrained().save_pretrained(folder)
    (stage := Stage(folder)).start()
    yield stage
    stage.vanish()


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def tab(browser, stage, screen):
    """No test may make a script fail, break the policy, or reach beyond the prefix."""
    faults, ours = [], re.compile(rf"http://[\w.]+:{stage.port}{PREFIX}/")
    with browser.new_context(**SCREENS[screen]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda each: ours.match(each.url) or faults.append(each.url))
        page.on("console", lambda each: "Policy" in each.text and faults.append(each.text))
        yield Tab(page, stage)
    stage.allow(None)
    wait_until(lambda: not stage.metric("intel_spec_running"))
    stage.scripts.clear()
    assert not faults


on_both_screens = pytest.mark.parametrize("screen", SCREENS)


@on_both_screens
def test_a_chat_shows_reasoning_and_speed_and_fits_the_screen(tab, stage, screen):
    page = tab.open().page
    expect(page.get_by_role("heading", level=1)).to_have_text("tiny")
    page.get_by_text("System prompt").click()
    page.get_by_role("textbox", name="System prompt").fill("Be brief.")
    wide = f"```py\n{CODE}\n```\n\n|{' column |' * 20}\n|{'-|' * 20}\n\n{'x' * 200}"
    tab.hear(f"<think>Let me see.</think>So: **a quick brown fox**\n\n{wide}", "a quick brown fox")
    assert stage.prompts[-1].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    expect(tab.answer.locator("strong")).to_have_text("a quick brown fox")
    expect(tab.turn.locator(".figures")).to_have_text(re.compile(r"^[\d.]+ tokens/s · \d+ of \d+"))
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(tab.turn.locator(".reasoning")).to_have_text("Let me see.")
    widths = page.evaluate("[...document.querySelectorAll('html, main')].map(e => e.scrollWidth)")
    assert max(widths) <= SCREENS[screen]["viewport"]["width"]
    expect(tab.message).to_be_in_viewport(ratio=1)

    shown = tab.answer.inner_html()
    page.reload()
    assert tab.answer.inner_html() == shown
    tab.hear("Yes.", "Sure?")
    assert stage.prompts[-1].count("a quick brown fox") == 2
    tab.press("New chat")
    tab.hear("Hello.")
    assert "fox" not in stage.prompts[-1]


def test_the_coloured_letters_are_those_that_the_server_says_were_guessed(tab, stage):
    words = "a quick brown fox"
    tab.open()
    stage.sent.clear()
    tab.hear(f"🙂 So **{words}**\n- `{words}`\n  ```\n  {words}\n  {words}\n  ```", words)
    chunks = map(json.loads, re.findall(r"data: (\{.*)", stage.sent.decode()))
    guessed = (
        each["choices"][0]["delta"]["content"] for each in chunks if each["guesses"]["origin"]
    )
    coloured = tab.answer.locator(".by-lookup")
    letters = re.findall(r"\w", "".join(coloured.all_inner_texts()))
    assert letters == re.findall(r"\w", "".join(guessed))
    assert 20 < len(letters) < 4 * 14
    tab.page.get_by_label("Show guesses").uncheck()
    expect(coloured.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")


@on_both_screens
def test_a_models_text_stays_text(tab):
    inert = [
        "<script>alert(1)</script>",
        '<img src="x" onerror="alert(1)"> &lt; <!-- -->',
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/metrics)",
        "2*3*4 and 2 * 3 * 4, snake_case_name, __init__, \\(x_1\\)",
    ]
    picture = f"http://{FAR}:{tab.stage.port}/secret.png"
    tab.open().hear("\n\n".join([*inert, f"![a cat]({picture})"]), "<b>Hi</b>")
    assert tab.answer.locator("p").all_inner_texts() == [*inert, "a cat"]
    assert tab.turn.locator(".question").inner_text() == "<b>Hi</b>"
    expect(tab.answer.locator(":not(p, span, a)")).to_have_count(0)
    expect(tab.answer.locator("a")).to_have_attribute("href", picture)


@on_both_screens
def test_a_stop_keeps_the_text_and_ends_the_decoding_and_retry_starts_again(tab, stage):
    tab.open()
    stage.allow(30)
    tab.ask(COUNTING)
    expect(tab.answer).to_contain_text("0 1 2 3 4 5")
    cancelled = stage.metric(name := 'intel_spec_answers_total{reason="cancelled"}')
    left = stage.metric(status := 'intel_spec_requests_total{status="200"}')
    tab.press("Stop")
    expect(tab.turn.locator(".figures")).to_contain_text("Stopped")
    wait_until(lambda: stage.metric(status) > left)
    passes = stage.passes
    stage.allow(None)
    wait_until(lambda: stage.metric(name) > cancelled)
    assert stage.passes <= passes + 1
    assert COUNTING.startswith(tab.answer.inner_text())
    stage.scripts.append("Anew.")
    tab.press("Retry")
    expect(tab.page.locator(".answer")).to_have_text(["Anew."])
    assert stage.prompts[-1] == stage.prompts[-2]


@on_both_screens
def test_a_server_that_goes_away_loses_nothing(tab, stage):
    tab.open()
    stage.allow(30)
    tab.ask(COUNTING)
    expect(tab.answer).to_contain_text("0 1 2 3 4 5")
    stage.vanish()
    try:
        expect(tab.turn.get_by_role("alert")).to_contain_text("went away")
        expect(tab.answer).to_contain_text("0 1 2 3 4 5")
        tab.press("Retry")
        expect(tab.turn.get_by_role("alert")).to_contain_text("cannot be reached")
    finally:
        stage.allow(None)
        stage.start()
    stage.scripts.append("Back.")
    tab.press("Retry")
    expect(tab.answer).to_have_text("Back.")
    expect(tab.page.get_by_role("alert")).to_have_count(0)


def test_a_refused_question_shows_the_reason_and_stays_out_of_the_chat(tab, stage):
    tab.open().hear("Fine.", "long " * 500)
    expect(tab.turn.get_by_role("alert")).to_contain_text("2048")
    tab.message.fill("Short")
    tab.press("Send")
    expect(tab.answer).to_have_text("Fine.")
    assert "long" not in stage.prompts[-1]


def test_a_wrong_key_is_asked_for_again_and_one_that_is_declined_later(tab):
    page = tab.open(key="wrong").page
    expect(page.get_by_text("refused that key")).to_be_visible()
    page.keyboard.press("Escape")
    tab.ask("Welcome.")
    tab.enter_key(f" {KEY} ")
    expect(tab.answer).to_have_text("Welcome.")
    assert KEY not in page.url


@pytest.mark.parametrize("host", ["127.0.0.1", FAR])
def test_code_and_answers_are_copied_exactly_even_while_they_grow(tab, stage, host):
    page = tab.open(host).page
    assert page.evaluate("isSecureContext") == (host != FAR)
    stage.allow(len(CODE) + 20)
    tab.ask(script := f"```py\n{CODE}\n```\n{COUNTING}")
    expect(tab.answer).to_contain_text("0 1 2")
    tab.press("Copy code")
    expect(button := page.get_by_label("Copy code")).to_have_text("Copied")
    stage.allow(None)
    expect(tab.turn).to_have_attribute("aria-busy", "false")
    expect(button).to_be_focused()
    assert tab.pasted() == CODE
    tab.press("Copy")
    expect(tab.turn.locator(".copy-answer")).to_have_text("Copied")
    assert tab.pasted() == script


def test_the_keyboard_is_enough_and_an_input_method_keeps_its_enter(tab, stage):
    page = tab.open().page
    expect(tab.message).to_be_focused()
    keyboard, protocol = page.keyboard, page.context.new_cdp_session(page)
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    protocol.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    enter = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}
    protocol.send("Input.dispatchKeyEvent", enter)
    protocol.send("Input.insertText", {"text": "日本"})
    expect(tab.message).to_have_value("a\n日本")
    stage.allow(30)
    stage.scripts.append(COUNTING)
    keyboard.press("Enter")
    expect(tab.answer).to_contain_text("0 1 2")
    assert "user\na\n日本<" in stage.prompts[-1]
    keyboard.press("Escape")
    expect(tab.turn.locator(".figures")).to_contain_text("Stopped")
    keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Retry")).to_be_focused()


MARKDOWN = """\
# A *title*

Some **bold with `a**b` and *more***, *one **in** another*, ***both***,
_this_, ~~gone~~ and \\*not\\*.
A [link](https://example.com/a_(b) "title"), <https://example.com>, ``a ` b`` and 5 * 3.

1. **First**: a step
   - inner
     - innermost
   - again

2. Code follows:
   ```sh
   echo "*a*"

     indented
   ```
3. Last

Then:
* one
* two

7. seven

> A quote
> > in a quote
>
> - with a list

---

| Name | Size \\| unit |
|:--|--:|
| `a\\|b` | **1** |
|| 2 |

````md
```py
nested
```
````

    indented code

~~~
never closed"""
# The tags and the words of a tree, without what only styles it.
OUTLINE = """const outline = (node) => {
  if (node.nodeType === Node.TEXT_NODE) return node.data;
  if (node.matches(".code-bar")) return "";
  if (node.matches("pre")) return `<pre>${encodeURI(node.textContent.trimEnd())}</pre>`;
  const inner = [...node.childNodes].map(outline).join("");
  if (node.matches("body, div, span, thead, tbody, li > p")) return inner;
  const detail = node.getAttribute("href") ?? "";
  return `<${node.localName.replace("del", "s")} ${detail}>${inner}</>`;
};"""


def outline_of(page, root):
    text = page.evaluate(f"() => {{ {OUTLINE} return outline({root}); }}")
    return re.sub(r"\s*(<[^>]*>)\s*", r"\1", text)


def test_markdown_that_streams_in_ends_as_markdown_it_reads_it(tab):
    page = tab.open().page
    page.evaluate(
        """async (text) => {
          const turn = new (await import("./turn.js")).Turn({ question: "" });
          document.getElementById("turns").append(turn.node);
          [...text].forEach((each, n) => {
            turn.answer.append(each, n % 5 < 2 ? "model" : null);
            turn.show();
          });
        }""",
        MARKDOWN,
    )
    ours = outline_of(page, "document.querySelector('.answer')")
    page.goto("about:blank")
    # Which of bold and italic is the outer one does not show.
    page.set_content(MarkdownIt("js-default").render(MARKDOWN.replace("***both***", "**_both_**")))
    assert ours == outline_of(page, "document.body")


def test_numbers_stay_the_models_own_and_an_address_is_one_link(tab):
    first, second = "https://example.com/Zürich_(1)", "https://example.com/a"
    tab.open().hear(f"42.\n\n3. See {first}.\n7. [{second}]({second}) ({second})")
    expect(tab.answer.locator("p").first).to_have_text("42.")
    assert tab.answer.locator("li").evaluate_all("all => all.map(each => each.value)") == [3, 7]
    assert tab.answer.locator("a").all_inner_texts() == [first, second, second]


def test_a_model_that_repeats_one_mark_is_still_shown(tab):
    marks = [
        ">",
        "- ",
        "1. ",
        "*a ",
        "**a ",
        "_a ",
        "`",
        "` `` ",
        "[",
        "[a](http://",
        "|-\n",
        "~~a ",
    ]
    are_whole = tab.open().page.evaluate(
        """async (marks) => {
          const { Turn } = await import("./turn.js");
          return marks.map((mark) => {
            const { node } = new Turn({ answer: { text: `${mark.repeat(5000)}\\nend` } });
            return node.querySelector(".answer").textContent.endsWith("end");
          });
        }""",
        marks,
    )
    assert all(are_whole)
