"""A source of tokens that says what it is told, under a real tokenizer and real text handling."""

import contextlib
import functools
from unittest.mock import Mock

from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.servers import serve_in_thread
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Generated, GeneratedText, Prefilled, Score, Stats
from tokenmill.pipeline.builder import PipelineBuilder

VOCAB_SIZE = 49152


@functools.cache
def _text_handling(**settings):
    config = ModelConfig(model=SMOLLM, served_model_name="reciter", **settings)
    return PipelineBuilder.load(config, Checkpoint(real_folder(SMOLLM)), VOCAB_SIZE)


class Reciter:
    vocab_size = VOCAB_SIZE
    max_model_len = 2048
    is_healthy = True
    stats = Stats()

    def __init__(self, **settings):
        self.model = _text_handling(**settings).join(self)
        self.tokenizer = self.model.prompts.tokenizer
        self.say("")

    def say(self, *texts, then=None, gives_ids=True):
        """One text for each choice. `then` is an error to end with; with no text it comes first.

        Each token's logprob is minus its length.
        """
        self._texts, self._error, self._gives_ids = texts, then, gives_ids

    @property
    def prompt(self):
        return self.tokenizer.decode(self.job.prompt_ids)

    def check(self, job):
        if job.num_logprobs is not None and not self._gives_ids:
            raise InvalidRequestError("logprobs is not offered upstream.", "logprobs")

    def submit(self, job, deliver):
        self.job = job
        if self._texts:
            num_scored = 0 if job.num_prompt_logprobs is None else len(job.prompt_ids) - 1
            deliver(Prefilled(0, [Score(-1.0, 1, [], [])] * num_scored))
        for choice, text in enumerate(self._texts):
            for update in self._updates(job, choice, text):
                deliver(update)
        if self._error:
            deliver(self._error)
        return Mock()

    def close(self):
        pass

    def _updates(self, job, choice, text):
        token_ids = self.tokenizer.encode(text if self._error else f"{text}<|im_end|>", False)
        for count, token_id in enumerate(token_ids[: job.max_tokens], start=1):
            is_spent = count == job.max_tokens
            ended_by = "stop_id" if token_id in job.stop_ids else "length" if is_spent else None
            piece = self.tokenizer.decode([token_id])
            if not self._gives_ids:
                yield GeneratedText(choice, "" if ended_by == "stop_id" else piece, 1, ended_by)
                continue
            top = [token_id] * (job.num_logprobs or 0)
            score = Score(-float(len(piece)), 1, top, [-float(len(piece))] * len(top))
            scores = [] if job.num_logprobs is None else [score]
            yield Generated(choice, [token_id], scores, ended_by)


@contextlib.contextmanager
def reciting(config=None, **settings):
    """A running server, with its `Reciter` as `source`."""
    source = Reciter(**settings)
    with serve_in_thread(source.model, config) as running:
        running.source = source
        yield running
