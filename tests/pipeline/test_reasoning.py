from dataclasses import replace

import pytest

from tests.support.scripted_text import (
    CHATML,
    ScriptedModel,
    byte_tokenizer,
    each_vocabulary,
    family_model,
    splits_of,
)
from tokenmill.core.request import Chat, Message, Tool
from tokenmill.core.sampling_params import StructuredOutputsParams

CHAT = Chat([Message("user", "Hi")])
JSON = StructuredOutputsParams(json_object=True)
HARMONY = (
    "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant<|channel|>final<|message|>"
)
MAY_THINK = CHATML + "{# <think> #}"
OPENS_THINKING = CHATML + "<think>{{ '\\n' }}"
# A template, and the start of a reply that thinks "Hm, so."
THOUGHTS = [
    (MAY_THINK, "\n<think>\nHm, so.\n</think>\n\n"),
    (OPENS_THINKING, "Hm, so.\n</think>\n\n"),
    (CHATML + "{# [THINK] #}", "[THINK]Hm, so.[/THINK]"),
    (CHATML + "{# <|channel> #}", "<|channel>thought\nHm, so.\n<channel|>"),
    ("{{ messages[0].content }}<|end|><|start|>assistant{# <|channel|> #}", HARMONY),
]
each_thought = pytest.mark.parametrize(("template", "thought"), THOUGHTS, ids=range(len(THOUGHTS)))


@each_thought
def test_thinking_is_split_from_the_answer_and_counted(template, thought):
    model, answer = ScriptedModel(template), "Use a < b,\n not <think.\n"
    prepared = model.prepare(CHAT, stop=["so."])
    assert prepared.job.constraint is None
    whole = model.reply(prepared, thought + answer)
    for choice in [
        whole,
        *(model.reply_in_pieces(prepared, p) for p in splits_of(thought + answer)),
    ]:
        assert (choice.reasoning, choice.text, choice.finished.reason) == (
            "Hm, so.",
            answer,
            "stop",
        )
    thinking = thought.rstrip().removesuffix("<|channel|>final<|message|>")
    assert whole.finished.num_reasoning_tokens == len(model.ids_of(thinking)) - 1


@each_thought
@each_vocabulary
def test_a_constraint_starts_where_thinking_ends(template, thought, tokenizer):
    model = ScriptedModel(template, tokenizer=tokenizer)
    prepared = model.prepare(CHAT, structured_outputs=JSON)
    assert model.allows(prepared, thought + '{"a": 1}')
    assert model.reply(prepared, thought + '{"a": 1}').text == '{"a": 1}'
    assert not model.allows(prepared, thought + "Hello") and not model.allows(prepared, thought)
    assert not model.allows(prepared, thought.partition("so.")[0])


def test_a_regex_keeps_its_leading_blanks():
    model = ScriptedModel(MAY_THINK)
    prepared = model.prepare(CHAT, structured_outputs=StructuredOutputsParams(regex="\n a"))
    for text in ("\n a", "<think>b</think>\n a"):
        assert model.allows(prepared, text) and model.reply(prepared, text).text == "\n a"


def test_a_call_may_be_quoted_in_thinking():
    model = ScriptedModel(MAY_THINK, tokenizer=byte_tokenizer(()))
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    prepared = model.prepare(replace(CHAT, tools=[Tool("f")]))
    text = f"<think>Write <tool_call>.</think>\n\nOne moment.\n{call}"
    choice = model.reply(prepared, text)
    assert model.allows(prepared, text)
    assert (choice.reasoning, choice.text, len(choice.calls)) == (
        "Write <tool_call>.",
        "One moment.",
        1,
    )


def test_a_reply_that_is_cut_off_while_thinking_has_no_answer():
    model = ScriptedModel(OPENS_THINKING)
    choice = model.fold(model.prepare(CHAT), model.as_tokens(model.ids_of("Hm")[:-1], "length"))
    assert (choice.reasoning, choice.text, choice.finished.num_reasoning_tokens) == ("Hm", "", 2)


@pytest.mark.parametrize(
    ("begun", "reasoning", "text"),
    [("<think>Hm", " so", "Yes"), ("<think></think>A", "", " soYes")],
)
def test_a_continued_message_goes_on_where_it_stood(begun, reasoning, text):
    model = ScriptedModel(MAY_THINK)
    chat = Chat([*CHAT.messages, Message("assistant", begun)], False, continue_final_message=True)
    choice = model.reply(model.prepare(chat), " so</think>Yes")
    assert (choice.reasoning, choice.text) == (reasoning, text)


@each_thought
def test_thinking_can_be_switched_off_without_a_switch_in_the_template(template, thought):
    model, chat = ScriptedModel(template), replace(CHAT, thinking=False)
    prepared = model.prepare(chat)
    if template == OPENS_THINKING:
        assert model.render(chat).endswith("<think>\n</think>\n\n")
        assert model.reply(prepared, "Yes").text == "Yes"
    else:
        start = "<|channel|>final<|message|>" * (thought == HARMONY)
        assert model.allows(prepared, f"{start}Yes") and not model.allows(prepared, f"{thought}Yes")


@pytest.mark.parametrize(
    ("name", "when_on", "when_off"),
    [
        ("Qwen-Qwen3-0.6B", "assistant\n", "</think>\n\n"),
        ("Qwen3.5-4B", "<think>\n", "</think>\n\n"),
        ("GLM-4.6", "<|assistant|>", "</think>"),
        ("deepseek-ai-DeepSeek-V3.1", "<think>", "</think>"),
        ("deepseekv3", "<think>\n", "</think>\n\n"),
        ("google-gemma-4-31B-it", "model\n", "<channel|>"),
        ("HuggingFaceTB-SmolLM3-3B", "assistant\n", "</think>\n"),
    ],
)
def test_each_familys_switch(name, when_on, when_off):
    model = family_model(name)
    assert model.render(replace(CHAT, thinking=True)).endswith(when_on)
    assert model.render(replace(CHAT, thinking=False)).endswith(when_off)
    assert model.prepare(replace(CHAT, thinking=False)).job.constraint is None


def test_the_effort_reaches_the_template_and_its_own_keywords_win():
    model = ScriptedModel("{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}")
    chat = replace(CHAT, thinking=True, reasoning_effort="minimal")
    assert model.render(chat) == "True True low"
    own = {"enable_thinking": False, "reasoning_effort": "x"}
    assert model.render(replace(chat, template_kwargs=own)) == "False  x"


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "GLM-4.6",
        "openai-gpt-oss-120b",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_earlier_thinking_parses_back_from_the_familys_template(name):
    model, turn = family_model(name), Message("assistant", "Yes.", reasoning="Hm, so.")
    prompt = model.render(CHAT)
    text = model.render(Chat([*CHAT.messages, turn], False)).removeprefix(prompt)
    choice = model.reply(model.prepare(CHAT), text.partition("Yes.")[0] + "Yes.")
    assert (choice.reasoning, choice.text) == ("Hm, so.", "Yes.")


@each_thought
@each_vocabulary
def test_thinking_is_closed_when_its_budget_is_spent(template, thought, tokenizer):
    model = ScriptedModel(template, tokenizer=tokenizer)
    prepared = model.prepare(replace(CHAT, thinking_budget_tokens=40))
    assert model.allows(prepared, f"{thought}Yes")
    opening, _, closing = thought.partition("Hm, so.")
    num_spent = opening.count("\n") - opening.startswith("\n")
    for text, is_allowed in [("a" * (40 - num_spent), True), ("a" * (41 - num_spent), False)]:
        assert model.allows(prepared, f"{opening}{text}{closing.lstrip()}Yes") == is_allowed
    assert not model.allows(prepared, opening + "a" * (40 - num_spent))  # an answer must follow


@each_vocabulary
@pytest.mark.parametrize("budget", [0, 1, 2**63])
def test_the_smallest_and_largest_budgets_hold_beside_tools(budget, tokenizer):
    model = ScriptedModel(MAY_THINK, tokenizer=tokenizer)
    tool = Tool("f", None, {"properties": {"a": {"type": ["number", "string"], "multipleOf": 2}}})
    prepared = model.prepare(replace(CHAT, tools=[tool], thinking_budget_tokens=budget))
    call = '<tool_call>{"name": "f", "arguments": {"a": 4}}</tool_call>'
    for length in range(4):
        assert model.allows(prepared, f"<think>{'a' * length}</think>{call}") == (length <= budget)


@pytest.mark.parametrize("tools", [[], [Tool("f")]])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_spent_budget_forces_the_closings_own_token(budget, tools):
    model = ScriptedModel(OPENS_THINKING, tokenizer=byte_tokenizer((), added=("</think>",)))
    prepared = model.prepare(replace(CHAT, tools=tools, thinking_budget_tokens=budget))
    for length in range(budget + 1):
        assert model.allows(prepared, f"{'a' * length}</think>Yes")
    in_pieces = model.ids_of("a" * budget + "</")[:-1] + model.ids_of("think>Yes")
    assert not model.allows(prepared, in_pieces)


@each_vocabulary
@pytest.mark.parametrize(
    ("answer", "params", "text", "num_calls"),
    [
        ("\n<response>Yes.</response>", {}, "Yes.", 0),
        ("Yes.", {}, "Yes.", 0),
        ('<response>{"a": 1}', {"structured_outputs": JSON}, '{"a": 1}', 0),
        ('<response>So.<|tool_call|>[{"name": "f", "arguments": {}}]', {}, "So.", 1),
        ('<tool_call>[{"name": "f", "arguments": {}}]', {}, "", 1),
    ],
)
def test_granites_tags_around_an_answer_or_a_call(answer, params, text, num_calls, tokenizer):
    model = ScriptedModel(MAY_THINK + "{# <response></response> #}", "granite", tokenizer)
    prepared = model.prepare(replace(CHAT, tools=[Tool("f")]), **params)
    reply = f"<think>Hm.</think>{answer}"
    assert model.allows(prepared, reply)
    for choice in [model.reply(prepared, reply), model.reply_in_pieces(prepared, [reply])]:
        assert (choice.reasoning, choice.text, len(choice.calls)) == ("Hm.", text, num_calls)


def test_a_budget_costs_nothing_where_the_model_cannot_think():
    assert ScriptedModel().prepare(replace(CHAT, thinking_budget_tokens=40)).job.constraint is None
