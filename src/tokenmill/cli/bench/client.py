"""Sends streamed completions and notes when each piece arrives."""

import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx2

from tokenmill.core.errors import TokenmillError

_TIMEOUT = httpx2.Timeout(900, connect=10)
# Ordinary tokens in every real vocabulary.
_PROMPT_IDS = range(400, 3000)
# After a random prompt, a greedy reply repeats itself. A server that drafts tokens from the text so
# far then takes several in each step. Sampled from a flattened distribution, a reply does not.
_VARIED = {"temperature": 2, "top_p": 1}
_GREEDY = {"temperature": 0}
_PHRASE_CHARACTERS = 16


class BenchError(TokenmillError):
    """The server cannot be measured."""


@dataclass(frozen=True)
class Timing:
    num_prompt_tokens: int
    num_output_tokens: int
    sent_s: float
    arrivals_s: list[float]  # of the pieces that carried tokens
    repeated_share: float = 0.0  # of the reply's phrases, those that it had written before

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s


class Client:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        vocab_size: int | None = None,
        may_speculate: bool = True,
    ) -> None:
        self.may_speculate = may_speculate
        self.model = ""
        self.max_model_len: int | None = None
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        is_tiny = vocab_size is not None and vocab_size < _PROMPT_IDS.stop
        self._prompt_ids = range(vocab_size or 0) if is_tiny else _PROMPT_IDS
        self._http = httpx2.AsyncClient(
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None),
        )

    async def choose_model(self, name: str | None) -> None:
        """Without a name, the first one that the server lists."""
        try:
            response = await self._http.get(f"{self._url}/models")
            models = {model["id"]: model for model in response.raise_for_status().json()["data"]}
            self.model = name or list(models)[0]  # noqa: RUF015 (an empty list is an error below)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise BenchError(
                f"Cannot list the models at {self._url}: {cause}. Check the URL and --api-key."
            ) from error
        self.max_model_len = models.get(self.model, {}).get("max_model_len")

    async def complete(self, num_prompt_tokens: int, num_output_tokens: int) -> Timing:
        """The prompt is fresh random ids, so that no cache helps."""
        body = {
            "model": self.model,
            "prompt": random.choices(self._prompt_ids, k=num_prompt_tokens),
            "max_tokens": num_output_tokens,
            **(_VARIED if self.may_speculate else _GREEDY),
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_s = time.perf_counter()
        try:
            arrivals_s, text, num_made = await self._read_stream(body)
        except (httpx2.HTTPError, ValueError) as error:
            raise BenchError(f"A request to {self._url} failed: {error!r}.") from error
        if num_made != num_output_tokens or not arrivals_s:
            raise BenchError(
                f"Asked for {num_output_tokens} tokens, and the server reported {num_made}. "
                "It must honour ignore_eos and stream_options.include_usage."
            )
        return Timing(
            num_prompt_tokens, num_output_tokens, sent_s, arrivals_s, repeated_share(text)
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _read_stream(self, body: dict[str, Any]) -> tuple[list[float], str, int | None]:
        arrivals_s: list[float] = []
        text, num_made = "", None
        async with self._http.stream("POST", f"{self._url}/completions", json=body) as response:
            if response.is_error:
                await response.aread()
                raise BenchError(
                    f"The server answered {response.status_code}: {response.text:.300}"
                )
            async for event in httpx2.EventSource(response):
                if event.data in ("", "[DONE]"):
                    continue
                chunk = json.loads(event.data)
                if "error" in chunk:
                    raise BenchError(f"The server failed in mid-stream: {chunk['error']}")
                for choice in chunk.get("choices") or ():
                    if choice.get("text") or not choice.get("finish_reason") or not arrivals_s:
                        arrivals_s.append(time.perf_counter())
                    text += choice.get("text") or ""
                num_made = (chunk.get("usage") or {}).get("completion_tokens", num_made)
        return arrivals_s, text, num_made


def repeated_share(text: str) -> float:
    phrases = [text[end - _PHRASE_CHARACTERS : end] for end in range(_PHRASE_CHARACTERS, len(text))]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0
