import dataclasses
import json
import subprocess

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.support import scripted_events
from tests.support.browser import Playground, open_browser
from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.reciter import reciting
from tests.support.servers import serve, serve_in_thread
from tests.support.vision import data_url, noise, save_tiny_vlm
from tokenmill.core.errors import InvalidRequestError, OverloadedError
from tokenmill.core.jobs import Stats
from tokenmill.core.server_config import ServerConfig


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    page = Playground(browser, server.url)
    page.set(temperature=0, max_tokens=8)
    return page


@pytest.fixture(scope="module")
def scripted():
    model = scripted_events.ScriptedEvents()
    with serve_in_thread(model) as server:
        yield server, model


@pytest.fixture(scope="module")
def reciter():
    with reciting() as server:
        yield server


def test_a_reply_shows_its_tokens_their_alternatives_and_figures(page, server):
    question = "What's the capital of France?"
    page.say(question)
    (choice,) = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=8,
        logprobs=True,
        top_logprobs=5,
    ).choices
    assert page[".content"].text == choice.message.content
    page[".show-tokens"].click()
    assert page[".tokens"].text.startswith(choice.message.content)
    first = page.all(".token")[0]
    ActionChains(page.browser).move_to_element(first).perform()
    shown = [json.loads(cell.text) for cell in page.all("#alternatives span:first-child")]
    assert shown == [other.token for other in choice.logprobs.content[0].top_logprobs]
    assert page["#speed"].text.endswith("tokens/s")

    page["#copy-curl"].click()
    command = page.wait(lambda: page["#curl"].get_attribute("textContent"))
    copied = json.loads(subprocess.run(command, shell=True, capture_output=True).stdout)
    assert copied["choices"][0]["message"]["content"] == choice.message.content

    page.say("And of Spain?")
    assert int(page["#cached"].text.split()[0]) >= 32
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(entry["name"].startswith(server.url) for entry in loaded)
    assert not [line for line in page.browser.get_log("browser") if line["source"] != "network"]


def test_the_schema_box_constrains_the_reply_and_a_mistake_loses_nothing(page):
    page.set(schema="{")
    page.say("Hi")
    assert page["#error"].text.startswith("JSON schema: this is not valid JSON")
    assert page.draft == "Hi" and not page.all(".message")
    page.set(schema='{"type": "nothing"}')
    page.say("")
    assert page[".status"].text.startswith("JSON schema: ") and "nothing" in page[".status"].text
    page.set(schema='{"const": "*é😀*"}', max_tokens=20)
    page[".retry"].click()
    page.settle()
    assert page.texts(".text") == ["Hi"] and json.loads(page[".content"].text) == "*é😀*"


def test_stop_keeps_the_message_the_reply_so_far_and_the_next_draft(page):
    page.set(max_tokens=400, schema='{"type": "string", "minLength": 9000}')
    page["#message"].send_keys("Tell a story.\nAnd then")
    page.wait(lambda: any(page.texts(".content")))
    page["#stop"].click()
    page.settle()
    assert page[".status"].text == "Stopped." and page[".content"].text
    assert page.texts(".text") == ["Tell a story."] and page.draft == "And then"
    assert page.focused == page["#message"]


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(browser, reciter):
    page = Playground(browser, reciter.url)
    page.set(system="Be brief.", max_tokens=3)
    reciter.source.say("**One** two three four")
    page.say("Count.")
    assert page[".status"].text.startswith("Cut off at the token limit.")
    page["#message"].send_keys("Go")
    before = page["#log"].text, page["#cached"].text
    page.reload()
    assert (page["#log"].text, page["#cached"].text) == before and page.draft == "Go"
    assert page[".content strong"].text == "One"
    page.say(" on.")
    assert all(
        part in reciter.source.prompt for part in ("Be brief.", "Count.", "**One**", "Go on.")
    )
    assert reciter.source.job.max_tokens == 3


def test_conversations_are_kept_apart_and_can_be_deleted(browser, reciter):
    page = Playground(browser, reciter.url)
    reciter.source.say("Yes.")
    page.say("First")
    page["#message"].send_keys("unsent")
    page["#new-chat"].click()
    page.wait(lambda: not page.all(".message"))
    page.say("Second")
    assert "First" not in reciter.source.prompt and "unsent" not in reciter.source.prompt
    page.wait(lambda: page.texts("#chat-list a") == ["Second", "First"])
    page["#chat-list a"].click()
    page.wait(lambda: page.draft == "unsent")
    assert page.texts(".text") == ["First"]
    page["#chat-list .remove"].click()
    browser.switch_to.alert.accept()
    page.wait(lambda: page.texts("#chat-list a") == ["Second"])


def test_editing_replaces_the_last_exchange_and_copies_an_earlier_one(browser, reciter):
    page = Playground(browser, reciter.url)
    reciter.source.say("Yes.")
    page.say("A")
    page.say("B")
    page[".edit"].click()
    page.press("!", Keys.ENTER)
    page.settle()
    assert page.texts(".text") == ["A", "B!"] and page.texts("#chat-list a") == ["A"]
    page.all(".edit")[0].click()
    page.press("?", Keys.ESCAPE)
    assert page.focused == page.all(".edit")[0]
    page.press(Keys.ENTER, "2", Keys.ENTER)
    page.settle()
    assert page.texts(".text") == ["A2"] and "B!" not in reciter.source.prompt
    browser.back()
    page.wait(lambda: page.texts(".text") == ["A", "B!"])


def test_a_failure_keeps_both_texts_shows_no_earlier_figures_and_is_left_out(browser, scripted):
    server, model = scripted
    page = Playground(browser, server.url)
    model.script = scripted_events.CALLS[:1] + scripted_events.CUT_OFF[-1:]
    model.script[-1] = dataclasses.replace(model.script[-1], num_unlisted_tokens=2)
    page.say("Fine")
    assert page["#cached"].text == "2 of 3 tokens"
    model.script = [OverloadedError("Too busy.")]
    page["#message"].send_keys("Doomed\nNext")
    page.settle()
    assert page[".status"].text == "Too busy." and page.texts("#figures dd") == ["\u2013"] * 4
    assert page.texts(".text") == ["Fine", "Doomed"] and page.draft == "Next"
    model.script = scripted_events.say("Back.")
    page.say("")
    assert [m.content for m in model.requests[-1].prompt.messages] == ["Fine", "", "Next"]


def test_a_double_click_sends_once(browser, scripted, monkeypatch):
    server, model = scripted
    monkeypatch.setattr(model, "queued_s", 0.3)
    monkeypatch.setattr(model, "requests", [])
    model.script = scripted_events.say("Once.")
    page = Playground(browser, server.url)
    page["#message"].send_keys("Hi")
    ActionChains(browser).click(page["#send"]).pause(0.1).click().perform()
    page.settle()
    assert page[".content"].text == "Once." and len(model.requests) == 1


def test_markdown_is_rendered_and_its_code_is_copied_as_written(browser, scripted):
    server, model = scripted
    model.script = scripted_events.say("1. a\n2. `b`\n\n```c\nif (a < b)\n  *p;\n```")
    page = Playground(browser, server.url)
    permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
    browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": permissions})
    page.say("List")
    assert page.texts(".content ol li") == ["a", "b"]
    page["pre .copy"].click()
    page.wait(lambda: page["pre .copy"].text == "Copied")
    assert browser.execute_script("return navigator.clipboard.readText()") == "if (a < b)\n  *p;\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<script>x</script>", "<p>&lt;script&gt;x&lt;/script&gt;</p>"),
        ("[a](javascript:x)", "<p>[a](javascript:x)</p>"),
        (
            "[a](data:image/png;base64,AA)",
            '<p><a target="_blank" rel="noopener noreferrer">a</a></p>',
        ),
        (
            "![a](https://a.test/a)",
            '<p>!<a href="https://a.test/a" target="_blank" rel="noopener noreferrer">a</a></p>',
        ),
    ],
)
def test_markdown_can_neither_run_nor_load_anything(scripted, text, html):
    server, _ = scripted
    assert server.post("/playground/markdown", text=text).json()["html"].strip() == html


def test_a_short_text_cannot_make_a_long_page(scripted):
    server, _ = scripted

    def render(*lines):
        return server.post("/playground/markdown", text="\n".join(lines))

    assert render("a|b", "-|-", "c", "", *"d" * 7000).json()["html"].count("<td>") == 2
    for quote in ("", "> "):
        rows = ["|a" * 200, "|-" * 200, *"a" * 200]
        assert "cells" in render(*(quote + row for row in rows)).json()["error"]["message"]
    assert len(render("[a]: http://a.test/" + "a" * 500, "", "[a] " * 100).content) < 2000


def test_a_reply_too_long_to_render_is_shown_as_text(browser, scripted):
    server, model = scripted
    text = "*a* " * 25_001
    model.script = scripted_events.say(text)
    page = Playground(browser, server.url)
    page.say("Hi")
    assert page.texts(".content") == [text]


def test_the_keyboard_reaches_each_token_of_a_character(browser, reciter):
    page = Playground(browser, reciter.url)
    reciter.source.say("A🦩")
    page.say("Bird?")
    for _ in range(2 + page["#attach"].is_displayed()):  # back over Retry
        ActionChains(browser).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(Keys.SHIFT).perform()
    page.press(Keys.ENTER, Keys.ARROW_RIGHT)
    assert page.focused.text == "🦩"
    assert page.texts("#alternatives .chosen:last-child span:first-child") == [
        "<0xF0><0x9F>",
        "<0xA6>",
        "<0xA9>",
    ]
    page.press(Keys.ESCAPE)
    assert not page["#alternatives"].is_displayed() and page.focused.text == "🦩"
    page.press(Keys.ESCAPE)
    assert page.focused == page[".show-tokens"]


def test_a_bad_setting_is_named_in_sight_on_a_phone(browser, scripted):
    server, model = scripted
    page = Playground(browser, server.url, size=(360, 700))
    page["#show-settings"].click()
    page["[name=seed]"].send_keys("abc")
    page.say("Hi")
    assert page["#error"].text.startswith("Seed: give a whole number")
    assert page.is_in_sight("#error") and page.is_in_sight("[name=seed]")
    page.press(Keys.ESCAPE)
    assert page.focused == page["#show-settings"] and not page["#settings"].is_displayed()
    page.set(seed=1)
    page["#show-settings"].click()
    model.script = [InvalidRequestError("It is too high.", "max_tokens")]
    page.say("")
    assert page[".status"].text.endswith("It is too high.") and page.is_in_sight(".status")


def test_keep_alives_are_not_shown(browser, scripted, monkeypatch):
    server, model = scripted
    monkeypatch.setattr("tokenmill.server.api.http.KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(model, "queued_s", 0.5)
    model.script = scripted_events.say("Late.")
    page = Playground(browser, server.url)
    page.say("Hi")
    assert page[".content"].text == "Late."


def test_reasoning_and_calls_are_shown_apart_and_results_go_back(browser, scripted):
    server, model = scripted
    model.script = scripted_events.CALLS
    page = Playground(browser, server.url)
    page.say("Weather?")
    assert page[".reasoning"].text == "Reasoning\nTwo cities."
    assert page[".content"].text == "Let me see."
    assert [call.text for call in page.all(".call")] == ['weather\n{"city": "Oslo"}', "weather\n{}"]
    model.script = scripted_events.say("Cold.")
    page.say("-3")
    page.say("-5")
    results = model.requests[-1].prompt.messages[2:]
    assert [(m.tool_call_id, m.content) for m in results] == [("a", "-3"), ("b", "-5")]
    assert page[".content"].text == "Cold."


def test_output_stays_text_and_fits_a_phone(browser, scripted):
    server, model = scripted
    markup = "<img src=x onerror=alert(1)><b>" + "W" * 200
    model.script = scripted_events.say(markup)
    page = Playground(browser, server.url, size=(360, 700))
    page.say("<i>Hi</i>")
    assert page[".content"].text == markup and not page.all("#log :is(img, b, i)")
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    assert not page["#copy-curl"].is_displayed()
    page["#show-settings"].click()
    assert page["#copy-curl"].is_displayed()


def test_the_page_asks_for_a_key_and_then_shows_the_live_cache_use(browser):
    with reciting(ServerConfig(api_key=("sesame",))) as server:
        page = Playground(browser, server.url)
        assert "needs an API key" in page["#error"].text
        page["#key"].send_keys("sesame\t")
        page.wait(lambda: page.all("#model option"))
        server.source.say("Hello")
        server.source.stats = Stats(num_pages=8, num_used_pages=2)
        page.say("Hi")
        page.wait(lambda: page["#cache-use"].text == "25.00% in use")
        page.reload()
        assert page.all("#model option") and page[".content p"].text == "Hello"
        assert server.post("/playground/markdown", text="Hi").status_code == 401


def test_a_page_of_another_origin_can_post_only_if_it_is_allowed(browser, scripted):
    home, _ = scripted
    browser.get(f"{home.url}/version")
    post = """return fetch(arguments[0], {method: "POST", body: '{"prompt": "Hi"}'})
        .then((response) => response.status, () => "blocked")"""
    for origins, outcome in {(): "blocked", (home.url,): 200}.items():
        model = scripted_events.ScriptedEvents(scripted_events.say("Hi"))
        with serve_in_thread(model, ServerConfig(allowed_origins=origins)) as server:
            assert browser.execute_script(post, f"{server.url}/generate") == outcome
        assert len(model.requests) == len(origins)


def test_only_the_pages_own_files_are_served(server):
    assert server.get("/playground/main.js").headers["content-type"].startswith("text/javascript")
    for name in ("nothing.js", "..%2Froutes.py", "%2e%2e"):
        assert server.get(f"/playground/{name}").status_code == 404


def test_the_log_follows_a_long_reply(browser, scripted):
    server, model = scripted
    line, end = scripted_events.say("word\n")
    model.script = [line] * 3000 + [end]
    page = Playground(browser, server.url)
    page.say("Go on.")
    measures = "const {scrollHeight: all, scrollTop: top, clientHeight: shown} = arguments[0];"
    script = f"{measures} return top > 10 * shown && all - top - shown < 2"
    assert page.wait(lambda: browser.execute_script(script, page["#log"]))


def test_images_outlast_a_reload_and_reach_the_model(browser, tmp_path):
    picture, notes = tmp_path / "picture.png", tmp_path / "notes.txt"
    noise(16, 16).save(picture)
    notes.write_text("Hi")
    with serve(save_tiny_vlm("idefics3", tmp_path / "model"), "--threads", 1) as server:
        page = Playground(browser, server.url)
        page.set(max_tokens=2)
        page["#files"].send_keys(str(notes))
        assert "notes.txt is not an image" in page.wait(lambda: page["#error"].text)
        page["#files"].send_keys(f"{picture}\n{picture}")
        page.wait(lambda: page.all(".attachment"))
        page[".attachment .remove"].click()
        page.reload()
        assert page["#attach"].is_displayed() and len(page.all(".attachment")) == 1
        page.say("What?")
        page.reload()
        assert page.wait(lambda: page[".bubble img"].get_property("naturalWidth")) == 16
        parts = [{"type": "image_url", "image_url": {"url": data_url(picture.read_bytes())}}]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
        usage = server.post("/v1/chat/completions", messages=messages, max_tokens=1).json()["usage"]
        assert page["#cached"].text.endswith(f"of {usage['prompt_tokens']} tokens")


def test_the_list_follows_loading_and_an_embedder_and_a_reranker_can_be_tried(browser):
    with serve(EMBEDDER, RERANKER, "--threads", 1) as server:
        page = Playground(browser, server.url, size=(360, 700))
        assert page.texts("#model option") == [EMBEDDER, f"{RERANKER} (not loaded)"]
        for model, caption in ((EMBEDDER, "384 values"), (RERANKER, "Relevance")):
            Select(page["#model"]).select_by_value(model)
            page.set(query="When does it depart?")
            page["#run"].click()
            page.wait(lambda: page.all("#results tr"))
            assert caption in page["caption"].text
            assert page.texts("#results td")[1] == "The train to the coast leaves at noon."
        page.wait(lambda: page.texts("#model option") == [EMBEDDER, RERANKER])
        page.reload()
        name = page["#model-name"]
        assert name.text == RERANKER
        assert name.get_property("scrollWidth") <= name.get_property("clientWidth")
