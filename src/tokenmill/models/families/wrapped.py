"""Checkpoints that wrap a language model with towers for images or sound, loaded for text."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.models.layers.decoder import Decoder
from tokenmill.models.options import Options

Family = Callable[[Options], Decoder]

# The language model's tensors are published under `model.language_model.`, `language_model.model.`
# or `model.text_model.`, and its head under `lm_head` or `language_model.lm_head`.
_PREFIX = "model.language_model.text_model.model."


def wrapped(describe_text: Family, towers: tuple[str, ...], is_tied: bool = False) -> Family:
    """`towers` are shell patterns of the other tensors, less any leading `model.`.

    `is_tied` is the wrapper's default. Either config can tie the head, and a stored head is used.
    """

    def describe(options: Options) -> Decoder:
        text = options.section("text_config")
        text.refuse_unless(is_causal=True)
        decoder = describe_text(text)
        return replace(
            decoder,
            optional_prefix=_PREFIX,
            ignored=(*decoder.ignored, *towers),
            is_head_tied=options.flag("tie_word_embeddings", is_tied) or decoder.is_head_tied,
        )

    return describe


def by_model_type(default: str, **families: Family) -> Family:
    """For a wrapper whose `text_config` names its own family."""
    return lambda text: text.choice("model_type", families, default)(text)
