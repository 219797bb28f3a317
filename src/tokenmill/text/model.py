"""A model as every front door sees it: requests go in, and events come out."""

import sys
import time
from collections.abc import Sequence

from tokenmill.errors import InvalidRequestError
from tokenmill.jobs import BeamSearch, Job, TokenSource
from tokenmill.request import Request, SamplingParams, Text
from tokenmill.text.defaults import GenerationDefaults
from tokenmill.text.generation import Generation
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.replies import PreparedRequest
from tokenmill.text.tokenizer import Tokenizer


class Model:
    def __init__(
        self,
        source: TokenSource,
        tokenizer: Tokenizer | None,
        prompts: PromptEncoder,
        defaults: GenerationDefaults,
        *,
        name: str,
        origin: str,
        commit: str | None,
    ) -> None:
        self.source = source
        self.prompts = prompts
        self.name = name
        self.origin = origin  # the hub id or folder
        self.commit = commit
        self.loaded_at = int(time.time())
        self._tokenizer = tokenizer
        self._defaults = defaults

    def prepare(self, request: Request) -> PreparedRequest:
        """Tokenizes, and raises every InvalidRequestError. Keep it off the event loop."""
        params, vocab_size = request.params, self.source.vocab_size
        if params.stop_strings and self._tokenizer is None:
            raise InvalidRequestError("stop needs a tokenizer. Use stop_token_ids.", "stop")
        self.prompts.check_ids(params.stop_token_ids or (), "stop_token_ids")
        self.prompts.check_ids(list(params.logit_bias or ()), "logit_bias")
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._defaults.end_ids
        if params.min_tokens and len(stop_ids) == vocab_size:
            raise InvalidRequestError("With min_tokens, not every id can stop.", "stop_token_ids")

        prompt_ids, is_cut = self.prompts.encode_to_fit(request)
        max_tokens = self._defaults.max_tokens if params.max_tokens is None else params.max_tokens
        room = self.source.max_model_len - len(prompt_ids)
        job = Job(
            prompt_ids=prompt_ids,
            sampling=self._defaults.resolve(params, vocab_size),
            max_tokens=room if max_tokens is None else min(max_tokens, room),
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            generated_ids=((),) * params.n,
            num_logprobs=params.logprobs and min(params.logprobs, vocab_size),
            num_prompt_logprobs=params.prompt_logprobs and min(params.prompt_logprobs, vocab_size),
            beams=_beams_of(params),
        )
        self.source.check(job)
        prompt = request.prompt
        return PreparedRequest(
            request, job, prompt.text if isinstance(prompt, Text) and not is_cut else None
        )

    def generate(
        self, requests: Sequence[PreparedRequest], max_running: int | None = None
    ) -> Generation:
        """Further requests wait while `max_running` choices are with the engine."""
        return Generation(self.source, self._tokenizer, requests, max_running or sys.maxsize)

    def close(self) -> None:
        self.source.close()


def _beams_of(params: SamplingParams) -> BeamSearch | None:
    if not params.use_beam_search:
        return None
    return BeamSearch(
        width=params.best_of or params.n,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
    )
