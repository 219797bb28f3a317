"""vLLM's tokenizer routes. Plain functions, so they run off the event loop."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from tokenmill.dialects.http import Json, find_model, json_response
from tokenmill.dialects.openai.errors import renaming
from tokenmill.dialects.openai.messages import LegacyChatOptions
from tokenmill.dialects.openai.unsupported import refuse_unsupported
from tokenmill.dialects.wire import JsonRoute, WireList, WireModel
from tokenmill.errors import InvalidRequestError
from tokenmill.request import Chat, Text
from tokenmill.text.message_dicts import to_messages

router = APIRouter(route_class=JsonRoute)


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


@router.post("/tokenize")
def tokenize(body: TokenizeBody, http: HttpRequest) -> Response:
    model = find_model(http, body.model)
    with renaming(body.tools_sent_as):
        token_ids = model.prompts.encode(body.to_prompt())
    spellings = model.prompts.tokenizer.spellings(token_ids) if body.return_token_strs else None
    return json_response(
        {
            "count": len(token_ids),
            "max_model_len": model.source.max_model_len,
            "tokens": token_ids,
            "token_strs": spellings,
        }
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, http: HttpRequest) -> Response:
    prompts = find_model(http, body.model).prompts
    prompts.check_ids(body.tokens, "tokens")
    return json_response({"prompt": prompts.tokenizer.decode(body.tokens)})
