"""POST /tokenize and /detokenize, as in vLLM. Plain functions, so they run off the event loop."""

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from tokenmill.dialects.http import find_model, json_response
from tokenmill.dialects.openai.bodies import ModelBody
from tokenmill.dialects.openai.messages import ChatOptions, WireMessage
from tokenmill.dialects.wire import JsonRoute, WireList
from tokenmill.errors import InvalidRequestError
from tokenmill.request import Chat, Text

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(ModelBody, ChatOptions):
    prompt: str | None = None
    messages: WireList[WireMessage] | None = None
    return_token_strs: bool = False

    def to_prompt(self) -> Text | Chat:
        self.refuse_unsupported()
        if self.messages is not None and self.prompt is None:
            return self.to_chat(self.messages)
        if self.prompt is not None and self.messages is None:
            return Text(self.prompt, self.add_special_tokens is not False)
        raise InvalidRequestError("Send either prompt or messages.", "prompt")


class DetokenizeBody(ModelBody):
    tokens: WireList[int]


@router.post("/tokenize")
def tokenize(body: TokenizeBody, http: HttpRequest) -> Response:
    model = find_model(http, body.model)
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
