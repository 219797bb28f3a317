"""What a checkpoint says of the text that its embedder or reranker reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.models.options import Options

# Any model takes these two names. One that has no such prompt adds nothing.
_USUAL_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class TextSettings:
    max_tokens: int  # that the model was trained for
    prompts: Mapping[str, str]
    default_prompt_name: str | None
    is_prompt_pooled: bool
    is_lower_case: bool
    dimensions: int | None  # to which vectors are cut
    messages: Options | None  # if texts go through the chat template

    @classmethod
    def read(cls, checkpoint: Checkpoint, max_positions: int) -> Self:
        def read(name: str) -> Options:
            return Options(checkpoint.read_json(name), origin=name)

        model, text = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
        prompts = {name: given or "" for name, given in model.section("prompts").values.items()}
        default_name = model.values.get("default_prompt_name")
        if not all(isinstance(prompt, str) for prompt in prompts.values()) or (
            default_name not in (None, *prompts)
        ):
            raise LoadError(
                f"In {model.origin}, prompts must be texts, and default_prompt_name one of them."
            )
        stated = checkpoint.tokenizer_home.read_json("tokenizer_config.json").get(
            "model_max_length"
        )
        usual = min(stated, max_positions) if type(stated) is int and stated > 0 else max_positions
        poolings = [path for kind, path in checkpoint.read_modules() if kind == "Pooling"]
        modalities, messages = text.section("modality_config"), None
        if "message" in modalities:
            variables = text.section("processing_kwargs").section("chat_template").values
            messages = modalities.section("message").with_values(variables=variables)
        return cls(
            max_tokens=min(text.count("max_seq_length", usual), max_positions),
            prompts=prompts,
            default_prompt_name=default_name,
            is_prompt_pooled=all(
                read(f"{path}/config.json").flag("include_prompt", True) for path in poolings
            ),
            is_lower_case=text.flag("do_lower_case", False),
            dimensions=model.optional("truncate_dim", model.count),
            messages=messages,
        )

    def prompt_named(self, name: str | None) -> str:
        name = self.default_prompt_name if name is None else name
        if name in _USUAL_NAMES:
            return next(filter(None, map(self.prompts.get, _USUAL_NAMES[name])), "")
        if name is not None and name not in self.prompts:
            raise InvalidRequestError(
                f"This model has no prompt named {name!r:.80}. Use: "
                f"{', '.join(sorted({*self.prompts, *_USUAL_NAMES}))}.",
                "prompt_name",
            )
        return self.prompts[name] if name else ""
