"""Requests of the shapes that coding agents send, through the real grammar and prefix cache."""

import itertools
import json
import re

import anthropic
import hypothesis
import hypothesis.strategies as st
import openai
import pytest

from tests.api.test_anthropic import IMAGE, TEMPLATE, client_of
from tests.api.test_responses import stream_of
from tests.support.checkpoints import SMOLLM
from tests.support.scripted_engine import ScriptedEngine, call_text, save_stand_in
from tests.support.servers import serve_in_thread
from tokenmill.server.api.openai.custom_input import CustomInputDecoder

RULES = "Work in small steps, and say what you changed. " * 60
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
NOTICE = "[The image here was left out, because this model reads only text.]"
EDIT = 'SET title\n"Café" 🙂\n'

READ = {"type": "function", "name": "read", "strict": False, "parameters": PATH}
GRAMMAR = {"syntax": "lark", "definition": 'start: "SET " /[a-z]+/ "\\n" /.+/ "\\n"'}
EDITOR = {"type": "custom", "name": "edit", "format": {"type": "grammar", **GRAMMAR}}
NOTES = {"type": "namespace", "name": "notes", "description": "Kept for a day.", "tools": [READ]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": PATH}
CODEX_TOOLS = [READ, EDITOR, NOTES, {"type": "web_search"}]


def item(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": parts}


OPENING = [
    item("developer", RULES),
    item("developer", "You may write files.", "Ask before you delete."),
    item("user", "The folder is /srv."),
    item("user", "Tidy up."),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_stand_in(SMOLLM, tmp_path_factory.mktemp("stand_in"))
    engine = ScriptedEngine(folder, served_model_name="local", chat_template=TEMPLATE)
    with serve_in_thread(engine.model) as running:
        running.engine, running.anthropic = engine, client_of(running)
        yield running


def last_prompt(served):
    return served.engine.exchanges[-1].prompt


def assert_each_prompt_is_reused(served):
    exchanges = served.engine.exchanges
    assert len(exchanges) > 1
    for earlier, later in itertools.pairwise(exchanges):
        assert later.num_cached_tokens >= 0.9 * earlier.num_prompt_tokens


def codex(served, items, tools=CODEX_TOOLS, **options):
    """The response, as it ended."""
    usual = {
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": str(len(items))},
    }
    events = stream_of(served, input=items, tools=tools, **usual | options)
    return [event["response"] for event in events if "response" in event][-1]


def result_of(call, output):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


def test_a_turn_of_codex(served):
    calls = f"{call_text('notes__read', path='a')}\n{call_text('edit', input=EDIT)}"
    served.engine.say(f"<think>Two steps.</think>{calls}", "Done.")
    first = codex(served, OPENING)
    _, read, edit = first["output"]
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "notes", "read")
    assert (edit["type"], edit["name"], edit["input"]) == ("custom_tool_call", "edit", EDIT)
    assert "Kept for a day." in last_prompt(served) and "web_search" not in last_prompt(served)

    picture = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
    results = [result_of(read, picture), result_of(edit, "Saved.")]
    second = codex(served, [*OPENING, *first["output"], *results, item("developer", "Be quick.")])
    assert second["output"][0]["content"][0]["text"] == "Done."
    texts = [part["text"] for message in OPENING for part in message["content"]]
    for text in [*texts, '"notes__read"', "SET title", NOTICE, "Saved.", "Be quick."]:
        assert text in last_prompt(served)
    assert_each_prompt_is_reused(served)
    num_cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert num_cached == served.engine.exchanges[-1].num_cached_tokens


def test_a_hosted_tool_is_left_out_with_one_warning_unless_it_is_forced(served, caplog):
    served.engine.say("Done.")
    hosted = {"type": "weather_service"}
    for _ in range(2):
        served.post("/v1/responses", input="Hi", tools=[hosted]).raise_for_status()
    assert caplog.text.count("weather_service") == 1
    for choice in (hosted, "required"):
        response = served.post("/v1/responses", input="Hi", tools=[hosted], tool_choice=choice)
        assert response.status_code == 400 and "Hosted tools" in response.text


def test_the_input_of_a_custom_tool_streams_as_text_and_follows_its_grammar(served):
    served.engine.say(call_text("edit", input=EDIT))
    events = stream_of(served, input="Hi", tools=[EDITOR])
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1 and "".join(deltas) == events[-3]["input"] == EDIT
    served.engine.say(call_text("edit", input="DROP title"))
    assert codex(served, OPENING)["status"] == "failed"


def test_a_custom_tool_in_a_chat(served):
    served.engine.say(call_text("edit", input=EDIT))
    custom = {"name": "edit", "format": {"type": "grammar", "grammar": GRAMMAR}}
    request = {"model": "local", "tools": [{"type": "custom", "custom": custom}]}
    request["tool_choice"] = {"type": "custom", "custom": {"name": "edit"}}
    messages = [{"role": "user", "content": "Hi"}]
    reply = served.client.chat.completions.create(messages=messages, **request).choices[0].message
    (call,) = reply.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "edit", EDIT)

    messages += [reply.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Saved."}]
    chunks = served.stream("/v1/chat/completions", messages=messages, **request)
    pieces = [piece for c in chunks for piece in c["choices"][0]["delta"].get("tool_calls", [])]
    assert pieces[0]["type"] == "custom" and "".join(p["custom"]["input"] for p in pieces) == EDIT
    assert '{"input": "SET title' in last_prompt(served)


@hypothesis.given(st.text(), st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
@hypothesis.example('\\u00e9\\"🙂🙂\\', True, None, 1)
def test_custom_input_is_decoded_however_it_is_split(text, is_ascii, indent, step):
    def decode(arguments):
        decoder = CustomInputDecoder()
        pieces = (arguments[start : start + step] for start in range(0, len(arguments), step))
        return "".join(map(decoder.decode, pieces))

    assert decode(json.dumps({"input": text}, ensure_ascii=is_ascii, indent=indent)) == text
    other_form = json.dumps({"inner": text})
    assert decode(other_form) == other_form


@pytest.mark.parametrize(
    ("choice", "callable_names"),
    [
        ({"type": "allowed_tools", "mode": "auto", "tools": [NOTES]}, {"notes__read"}),
        ({"type": "allowed_tools", "mode": "required", "tools": CODEX_TOOLS[::3]}, {"read"}),
        ({"type": "function", "name": "notes.read"}, {"notes__read"}),
        ("required", {"read", "notes__read"}),
    ],
)
def test_a_choice_limits_the_calls_and_keeps_the_prompt(served, choice, callable_names):
    for name in ("read", "notes__read"):
        served.engine.say(call_text(name, path="a"))
        response = codex(served, OPENING, tool_choice=choice)
        assert (response["status"] == "completed") == (name in callable_names)
    served.engine.say(call_text(min(callable_names), path="a"))
    codex(served, OPENING, tool_choice=choice)
    codex(served, OPENING)
    assert len({exchange.prompt for exchange in served.engine.exchanges}) == 1


def test_allowed_tools_in_a_chat(served):
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    for name, status in [("a", 500), ("b", 200)]:
        served.engine.say(call_text(name))
        response = served.post("/v1/chat/completions", **request, tool_choice=choice)
        assert response.status_code == status


@pytest.mark.parametrize(("budget", "status"), [(-1, 200), (50, 200), (2, 500), (0, 500)])
def test_a_budget_for_thinking_reaches_the_grammar(served, budget, status):
    served.engine.say("<think>One, two, three.</think>Four.")
    response = served.post("/v1/chat/completions", messages=[USER], thinking_token_budget=budget)
    assert response.status_code == status


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(served):
    served.engine.say("Fine.")
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    for strict, status in [(False, 200), (True, 400)]:
        tools = [{"name": "tag", "strict": strict, "parameters": schema, "input_schema": schema}]
        for route, field in [("responses", "input"), ("messages", "messages")]:
            response = served.post(f"/v1/{route}", **{field: [USER]}, tools=tools, max_tokens=9)
            assert response.status_code == status


def test_codex_loads_tools_without_losing_its_prefix(served):
    served.engine.say(call_text("tool_search", path="notes"), call_text("notes__read", path="a"))
    items = [{"type": "additional_tools", "role": "developer", "tools": [READ, SEARCH]}, *OPENING]
    (search,) = codex(served, items, [])["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"path": "notes"})
    items += [
        search,
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [NOTES]},
    ]
    assert codex(served, items, [])["output"][0]["namespace"] == "notes"
    assert "Kept for a day." in last_prompt(served)
    assert_each_prompt_is_reused(served)

    removal = {"type": "configuration_update", "tools": {"remove": [NOTES]}}
    assert codex(served, [*items, removal], [])["status"] == "failed"


def test_a_reference_to_a_stored_item(served):
    served.engine.say("Blue.")
    (answer,) = codex(served, OPENING, store=True)["output"]
    reference = {"type": "item_reference", "id": answer["id"]}
    codex(served, [*OPENING, reference, item("user", "Why?")])
    assert "assistant\nBlue." in last_prompt(served)
    with pytest.raises(openai.BadRequestError, match="twice"):
        served.client.responses.create(input=[reference] * 2)


def claude_code(served, messages, **options):
    header = f"x-anthropic-billing-header: version=1.{len(messages)}; entry=test;"
    tools = [
        {"name": "Read", "input_schema": PATH},
        {"name": "Timer", "description": "Rings.", "input_schema": PATH, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    with served.anthropic.beta.messages.stream(
        model="local",
        system=[{"type": "text", "text": text} for text in (header, RULES)],
        messages=messages,
        tools=tools,
        max_tokens=32000,
        thinking={"type": "adaptive", "display": "updates"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        **options,
    ) as stream:
        return stream.get_final_message()


def answered(message, *content):
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": content}
    return [message.to_param(), {"role": "user", "content": [result]}]


def system(*blocks, **fields):
    return {"role": "system", "content": blocks, **fields}


QUESTION = [
    {"role": "user", "content": "Tidy up."},
    system({"type": "text", "text": "The folder is /srv.", "cache_control": {"type": "ephemeral"}}),
]


def test_a_turn_of_claude_code(served):
    served.engine.say(f"<think>Look first.</think>{call_text('Read', path='a')}", "Done.")
    first = claude_code(served, QUESTION)
    assert (first.content[0].thinking, first.stop_reason) == ("", "tool_use")
    assert not re.search("billing|Rings|web_search", last_prompt(served))

    text = {"type": "text", "media_type": "text/plain", "data": "Chapter one."}
    pdf = {"type": "base64", "media_type": "application/pdf", "data": ""}
    documents = [{"type": "document", "source": source} for source in (text, pdf)]
    second = claude_code(served, [*QUESTION, *answered(first, IMAGE, *documents)])
    for part in ["/srv", "Look first.", NOTICE, "Chapter one.", "The document here was left out"]:
        assert part in last_prompt(served)
    assert_each_prompt_is_reused(served)
    _, num_tokens, num_cached = served.engine.exchanges[-1]
    counts = second.usage.input_tokens, second.usage.cache_read_input_tokens
    assert counts == (num_tokens - num_cached, num_cached)


@pytest.mark.parametrize("way", ["result", "reference", "definition"])
def test_claude_code_loads_tools_without_losing_its_prefix(served, way):
    served.engine.say(call_text("Read", path="a"), call_text("Timer", path="a"))
    first = claude_code(served, QUESTION)
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        claude_code(served, QUESTION)
    reference = {"type": "tool_reference", "name": "Timer"}
    definition = {"name": "Timer", "description": "Rings.", "input_schema": PATH}
    if way == "result":
        turns = answered(first, {"type": "tool_reference", "tool_name": "Timer"})
    else:
        tool = reference if way == "reference" else {"type": "tool_definition", way: definition}
        turns = [*answered(first), system({"type": "tool_addition", "tool": tool})]
    assert claude_code(served, [*QUESTION, *turns]).content[0].name == "Timer"
    assert last_prompt(served).count("Rings.") == 1
    assert_each_prompt_is_reused(served)
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        claude_code(
            served, [*QUESTION, *turns, system({"type": "tool_removal", "tool": reference})]
        )


def test_a_system_turn_that_clears_lasts_until_the_next_user_turn(served):
    served.engine.say("Done.")
    turns = [*QUESTION, system({"type": "text", "text": "Hurry."}, clear_at="next_user_message")]
    reply = claude_code(served, turns)
    assert "Hurry." in last_prompt(served)
    claude_code(served, [*turns, reply.to_param(), QUESTION[0]])
    assert "Hurry." not in last_prompt(served) and "/srv" in last_prompt(served)


def test_an_overflow_is_worded_so_that_claude_code_compacts(served):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+"):
        claude_code(served, [{"role": "user", "content": "word " * 33000}])


USER, DONE = {"role": "user", "content": "Go on."}, {"role": "assistant", "content": "Done."}
CUT_OFF = {"name": "read", "arguments": '{"path": "ha'}


def called(**function):
    call = {"id": "c", "type": "function", "function": CUT_OFF | function}
    return {"role": "assistant", "tool_calls": [call]}


def chat_result(content):
    return {"role": "tool", "tool_call_id": "c", "content": content}


def blocks(role, *content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("route", "history", "kept"),
    [
        ("chat/completions", [called(), chat_result("Cut.")], "Cut."),
        ("chat/completions", [called(arguments=["listed"])], "listed"),
        ("chat/completions", [called(), chat_result([{"type": "image_url"}])], NOTICE),
        ("chat/completions", [called(), chat_result({"rows": 3})], '{"rows": 3}'),
        ("chat/completions", [called(), chat_result([{"row": 3}])], '[{"row": 3}]'),
        ("chat/completions", [called(), chat_result(47.5)], "47.5"),
        ("chat/completions", [DONE, blocks("user", {"type": "image_url"}, "See?")], "See?"),
        ("chat/completions", [blocks("user", {"type": "image_url"})], NOTICE),
        ("chat/completions", [{"role": "assistant", "refusal": "No way."}], "No way."),
        ("chat/completions", [blocks("assistant", {"type": "thinking", "thinking": "Hm."})], "Hm."),
        ("responses", [{"type": "function_call", "call_id": "c", **CUT_OFF}], "read"),
        ("responses", [{"type": "function_call_output", "output": "Stray."}], "Stray."),
        ("responses", [{"type": "web_search_call", "id": "w"}, DONE], "Done."),
        ("responses", [{"type": "compaction", "encrypted_content": "x"}], "left out"),
        ("responses", [blocks("assistant", {"type": "refusal", "refusal": "No way."})], "No way."),
        ("responses", [{"type": "function_call_output", "output": [47, 11]}], "[47, 11]"),
        ("messages", [DONE, blocks("user", IMAGE)], NOTICE),
        ("messages", [blocks("user", IMAGE)], NOTICE),
        ("messages", [blocks("assistant", {"type": "server_tool_use"}), DONE], "Done."),
        (
            "messages",
            [blocks("assistant", {"type": "compaction", "content": "So far."})],
            "So far.",
        ),
        (
            "messages",
            [blocks("assistant", {"type": "thinking", "signature": "tokenmill/AA?"}), DONE],
            "Done.",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_one_bad_item_does_not_end_a_conversation(served, route, history, kept):
    served.engine.say("Fine.")
    field = "input" if route == "responses" else "messages"
    response = served.post(f"/v1/{route}", **{field: [USER, *history, USER]}, max_tokens=9)
    assert response.status_code == 200, response.text
    assert kept in last_prompt(served)
