"""Random conversations, in any order of roles, whose every text is a word of its own."""

import itertools
import json
import random

from tokenmill.core.request import Chat, Message, Tool, ToolCall

TOOL = Tool("look", "Looks-it-up.", {"type": "object", "properties": {"q": {"type": "string"}}})
BROKEN_ARGUMENTS = ['{"q": "WORD', '["WORD"]', "WORD", '{"q": "\\ud83d WORD"}', "[" * 2000 + "WORD"]


def random_chat(seed, max_turns=7):
    """The chat, and the words that its prompt must hold."""
    rng, words, messages, ids = random.Random(seed), [], [], itertools.count()

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def content():
        return rng.choice([word] * 6 + [lambda: [word(), word()], lambda: ""])()

    def call():
        is_broken = rng.random() < 0.15
        arguments = rng.choice(BROKEN_ARGUMENTS) if is_broken else json.dumps({"q": "WORD"})
        return ToolCall(f"call_{next(ids)}", TOOL.name, arguments.replace("WORD", word()))

    kinds = ["system"] * 2 + ["developer", "orphan"] + ["user", "assistant", "calls"] * 3
    for kind in ["system"] * rng.randrange(2) + rng.choices(kinds, k=rng.randint(1, max_turns)):
        reasoning = rng.choice(["", "", "Hm."])
        if kind == "calls":
            text = rng.choice([content, str])()
            calls = [call() for _ in range(rng.randint(1, 2))]
            messages.append(Message("assistant", text, reasoning=reasoning, tool_calls=calls))
            answered = [call for call in calls if rng.random() < 0.85]
            messages += [Message("tool", content(), tool_call_id=call.id) for call in answered]
        elif kind == "orphan":
            messages.append(Message("tool", content(), tool_call_id=rng.choice([None, "gone"])))
        else:
            messages.append(Message(kind, content(), reasoning=reasoning * (kind == "assistant")))
    tools = [TOOL] * rng.randrange(2)
    return Chat(messages, tools=tools), [*words, *(tool.description for tool in tools)]
