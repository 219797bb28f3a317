"""gpt-oss. A call is a message of its own, whose recipient comes before or after its channel."""

from tokenmill.pipeline.tool_calls.format import ToolFormat

_CHANNEL = "<|channel|>commentary"

HARMONY = ToolFormat(
    name="harmony",
    aliases=["openai", "gpt_oss"],
    signs=["<|channel|>"],
    leads=["to=functions.", f"{_CHANNEL} to=functions."],
    heads=[
        f"{address}{content_type}<|message|>"
        for address in (f" to=functions.$name{_CHANNEL}", f"{_CHANNEL} to=functions.$name")
        for content_type in (" json", " <|constrain|>json", "")
    ],
    preamble=(f"{_CHANNEL}<|message|>", "<|end|><|start|>assistant"),
    end_tokens=["<|call|>"],
)
