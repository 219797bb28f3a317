"""vLLM's tokenizer routes."""

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import charge, scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Chat, Text
from tokenmill.pipeline.input.message_dicts import to_messages
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import find_model, off_loop
from tokenmill.server.api.openai.messages import LegacyChatOptions
from tokenmill.server.api.openai.unsupported import refuse_unsupported
from tokenmill.server.api.wire import Json, WireList, WireModel

_BYTES_PER_SPELLING = 120
_BYTES_PER_DECODED_TOKEN = 300


class TokenizeBody(LegacyChatOptions):
    model: str | None = None
    prompt: str | None = None
    messages: WireList[Json] | None = None
    return_token_strs: bool = False

    def to_prompt(self) -> Text | Chat:
        refuse_unsupported(self)
        if self.messages is not None and self.prompt is None:
            return self.to_chat(to_messages(self.messages))
        if self.prompt is not None and self.messages is None:
            if self.tools or self.functions:
                raise InvalidRequestError("tools needs messages, not a prompt.", "tools")
            return Text(self.prompt, self.add_special_tokens is not False)
        raise InvalidRequestError("Send either prompt or messages.", "prompt")


class DetokenizeBody(WireModel):
    model: str | None = None
    tokens: WireList[int]


async def tokenize(body: TokenizeBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, None)
    return await off_loop(lambda: _tokenize(body, model))


def _tokenize(body: TokenizeBody, model: Pipeline) -> Json:
    with renaming(body.tools_sent_as):
        token_ids = model.prompts.encode(body.to_prompt())
    spellings = None
    if body.return_token_strs:
        charge(_BYTES_PER_SPELLING * len(token_ids), "token_strs", "return_token_strs")
        spellings = model.prompts.tokenizer.spellings(token_ids)
    return {
        "count": len(token_ids),
        "max_model_len": model.source.max_model_len,
        "tokens": token_ids,
        "token_strs": spellings,
    }


async def detokenize(body: DetokenizeBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, None)
    return await off_loop(lambda: _detokenize(body, model))


def _detokenize(body: DetokenizeBody, model: Pipeline) -> Json:
    with scratch(_BYTES_PER_DECODED_TOKEN * len(body.tokens), "detokenizing", "tokens"):
        model.prompts.check_ids(body.tokens, "tokens")
        return {"prompt": model.prompts.tokenizer.decode(body.tokens)}


async def describe_tokenizer(http: HttpRequest) -> Json:
    """With this, lm-evaluation-harness needs no tokenizer of its own."""
    model = await find_model(http, http.query_params.get("model"), None)
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **model.prompts.tokenizer.named_tokens,
        "chat_template": model.prompts.template_source,
        "model_max_length": model.source.max_model_len,
    }
