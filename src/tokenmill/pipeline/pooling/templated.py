"""Inputs that reach a language model through a chat template. Only their texts are ever cut."""

from collections.abc import Sequence

import jinja2

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.request import Chat, Message
from tokenmill.models.options import Options
from tokenmill.pipeline.input.control_tokens import ControlTokenGuard
from tokenmill.pipeline.input.jinja import compile_template
from tokenmill.pipeline.pooling.inputs import Encoded, Item, Limit, Window, tokenize_windows
from tokenmill.pipeline.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on.
QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_ROLES = {1: ["user"], 2: ["query", "document"]}


class TemplateEncoder:
    """A prompt is the system's message. The texts of a pair are a `query` and a `document`."""

    def __init__(self, tokenizer: Tokenizer, source: str, options: Options) -> None:
        self._tokenizer = tokenizer
        self._guard = ControlTokenGuard(tokenizer)
        try:
            self._template = compile_template(source)
        except jinja2.TemplateError as error:
            raise LoadError(f"The chat template is not valid Jinja: {error}.") from error
        self._variables = {**tokenizer.named_tokens, **options.section("variables").values}
        self._has_parts = options.values.get("format") == "structured"

    def encode(self, items: Sequence[Item], limit: Limit, is_framed: bool) -> list[Encoded]:
        return [Encoded(self._encode(item, limit)) for item in items]

    def _encode(self, item: Item, limit: Limit) -> list[int]:
        windows = tokenize_windows(self._tokenizer.backend, item.texts, limit)
        pairs = zip(windows, item.max_tokens, strict=True)
        counts = [len(limit.cut(window.token_ids, most)) for window, most in pairs]
        is_whole = all(window.is_whole for window in windows)
        while True:  # a cut can change the tokens beside it
            texts = [self._cut(w, count, limit) for w, count in zip(windows, counts, strict=True)]
            token_ids = self._render(item.prompt, texts)
            if len(token_ids) <= limit.max_tokens:
                return token_ids
            counts = limit.share(counts, len(token_ids) - sum(counts), item.place, is_whole)

    def _cut(self, window: Window, count: int, limit: Limit) -> str:
        if count == len(window.token_ids) or not count:
            return window.text if count else ""
        (encoding,) = self._tokenizer.backend.encode_batch([window.text], add_special_tokens=False)
        if limit.keeps_end:
            return window.text[encoding.offsets[-count][0] :]
        return window.text[: encoding.offsets[count - 1][1]]

    def _render(self, prompt: str, texts: list[str]) -> list[int]:
        roles = ["system"] * bool(prompt) + _ROLES[len(texts)]

        def render(guarded: Chat) -> str:
            contents = [message.texts[0] for message in guarded.messages]
            messages = [
                {"role": role, "content": [{"type": "text", "text": t}] if self._has_parts else t}
                for role, t in zip(roles, contents, strict=True)
            ]
            try:
                return self._template(**self._variables | {"messages": messages})
            except jinja2.TemplateError as error:
                raise InvalidRequestError(
                    f"This model's template does not take such an input: {error}. A reranker "
                    "needs a query and a document.",
                    "input",
                ) from None

        chat = Chat([Message("user", text) for text in [prompt] * bool(prompt) + texts])
        return self._guard.encode(self._guard.render(chat, render), add_special_tokens=False)
