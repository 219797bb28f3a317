import json
import subprocess

import pytest
from selenium.webdriver import ActionChains

from tests.support import scripted_events
from tests.support.browser import Playground, open_browser
from tests.support.reciter import reciting
from tests.support.servers import serve_in_thread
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
    first = page.all(".token")[0]
    ActionChains(page.browser).move_to_element(first).perform()
    shown = [json.loads(cell.text) for cell in page.all("#alternatives span:first-child")]
    assert shown == [other.token for other in choice.logprobs.content[0].top_logprobs]
    assert page["#speed"].text.endswith("tokens/s")

    page["#copy"].click()
    command = page.wait(lambda: page["#curl"].get_attribute("textContent"))
    copied = json.loads(subprocess.run(command, shell=True, capture_output=True).stdout)
    assert copied["choices"][0]["message"]["content"] == choice.message.content

    page.say("And of Spain?")
    assert int(page["#cached"].text.split()[0]) >= 32
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(entry["name"].startswith(server.url) for entry in loaded)
    assert not [line for line in page.browser.get_log("browser") if line["source"] != "network"]


def test_the_schema_box_constrains_the_reply_and_a_mistake_loses_nothing(page):
    for schema, complaint in [("{", "not valid JSON"), ('{"type": "nothing"}', "nothing")]:
        page["#message"].clear()
        page.set(schema=schema)
        page.say("Hi")
        assert complaint in page["#error"].text
        assert page["#message"].get_attribute("value") == "Hi" and not page.all(".message")
    page.set(schema='{"const": "é😀"}', max_tokens=20)
    page.say("")
    assert json.loads(page[".content"].text) == "é😀"


def test_stop_ends_the_reply(page):
    page.set(max_tokens=400, schema='{"type": "string", "minLength": 9000}')
    page["#message"].send_keys("Tell a story.\n")
    page.wait(lambda: page.all(".token"))
    page["#stop"].click()
    page.wait(page["#send"].is_displayed)
    assert page[".note"].text == "Stopped."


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
    assert not page["#copy"].is_displayed()
    page["#show-settings"].click()
    assert page["#copy"].is_displayed()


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
