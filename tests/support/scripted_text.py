"""The real text layer and real grammars, over a byte vocabulary and a source with no model."""

import functools
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from tests.support.templates import source_of
from tokenmill import SamplingParams
from tokenmill.core.events import fold
from tokenmill.core.jobs import Generated, GeneratedText, Prefilled
from tokenmill.core.request import Request
from tokenmill.engine.grammar.compiler import GrammarCompiler
from tokenmill.pipeline.input.chat_template import ChatTemplate
from tokenmill.pipeline.input.defaults import GenerationDefaults
from tokenmill.pipeline.input.prompts import PromptEncoder
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.tokenizer import Tokenizer
from tokenmill.pipeline.tool_calls.registry import FORMATS

END = "</s>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KNOWN = " ".join(text for format in FORMATS for text in [*format.markers, *format.end_tokens])
_KNOWN += "<|im_start|><|im_end|><think></think>[THINK][/THINK]<|channel><channel|>"
MARKERS = tuple(sorted(set(re.findall(r'<\|"\|>|<[^\s<>$"]+>|\[/?[A-Z_]+\]', _KNOWN))))
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@functools.cache
def byte_tokenizer(specials=MARKERS, added=()):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {letter: id for id, letter in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, "<s>", *specials])
    backend.add_tokens(list(added))
    return Tokenizer(backend, {"eos_token": END, "bos_token": "<s>"})


# Families differ in which of their markers are special tokens.
each_vocabulary = pytest.mark.parametrize(
    "tokenizer", [byte_tokenizer(), byte_tokenizer(())], ids=["special", "plain"]
)


@functools.cache
def _compiler_of(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size())


class ScriptedSource:
    max_model_len = 20_000

    def __init__(self, tokenizer):
        self.vocab_size = tokenizer.backend.get_vocab_size()
        self.grammars = _compiler_of(tokenizer)
        self.updates = []
        self.cancelled = []

    def check(self, job):
        if job.constraint:
            self.grammars.check(job.constraint)

    def submit(self, job, deliver):
        for update in [Prefilled(0, []), *self.updates]:
            deliver(update)
        return SimpleNamespace(cancel=lambda choice=None: self.cancelled.append(choice))


class ScriptedModel:
    def __init__(self, template=CHATML, parser=None, tokenizer=None):
        self.tokenizer = tokenizer = tokenizer or byte_tokenizer()
        self.source = ScriptedSource(tokenizer)
        self.template = ChatTemplate(template, tokenizer.named_tokens, parser)
        self.end_id = tokenizer.backend.token_to_id(END)
        prompts = PromptEncoder(
            tokenizer,
            self.template,
            vocab_size=self.source.vocab_size,
            max_model_len=self.source.max_model_len,
            allow_control_tokens=False,
            truncate=False,
        )
        defaults = GenerationDefaults(_NEUTRAL, frozenset([self.end_id]), None)
        self.model = Pipeline(
            self.source, tokenizer, prompts, defaults, name="m", origin="m", commit=None
        )

    def prepare(self, prompt, **params):
        return self.model.prepare(Request(prompt, SamplingParams(max_tokens=None, **params)))

    def render(self, chat):
        return self.tokenizer.decode(self.model.prompts.encode(chat))

    def events(self, prepared, updates):
        self.source.updates = updates
        return list(self.model.generate([prepared]).events())

    def ids_of(self, text):
        return [*self.tokenizer.encode(text, False), self.end_id]

    def allows(self, prepared, text):
        """Whether the grammar lets the model write this text and then end; or these ids."""
        matcher = self._start(prepared)
        for token_id in self.ids_of(text) if isinstance(text, str) else text:
            if not self._allowed(matcher)[token_id]:
                return False
            matcher.advance([token_id])
        return matcher.has_ended

    def as_tokens(self, token_ids, ended_by="stop_id"):
        *others, last = token_ids
        updates = [Generated(0, [id], [], None) for id in others]
        return [*updates, Generated(0, [last], [], ended_by)]

    def reply(self, prepared, text):
        """The choice, when the text comes one token at a time."""
        return self.fold(prepared, self.as_tokens(self.ids_of(text)))

    def reply_in_pieces(self, prepared, pieces, ended_by="stop_id"):
        """The choice, when the source gives only text."""
        updates = [GeneratedText(0, piece, 1, None) for piece in pieces]
        return self.fold(prepared, [*updates, GeneratedText(0, "", 0, ended_by)])

    def fold(self, prepared, updates):
        (reply,) = fold(self.events(prepared, updates))
        return reply.choices[0]

    def babble(self, prepared, seed, max_tokens=600):
        """The choice, when any token that the grammar allows may come. Markers are likelier."""
        rng, matcher = random.Random(seed), self._start(prepared)
        texts = map(self.tokenizer.token_bytes, range(self.source.vocab_size))
        weights = np.array([20 if len(t) > 1 or t in b"\"'}])<>\n" else 1 for t in texts])
        names = list(prepared.structure.tools)
        markers = [marker for marker in sorted(prepared.structure.markers) if marker]
        token_ids, planned = [], []
        while not matcher.has_ended and len(token_ids) < max_tokens:
            allowed = self._allowed(matcher)
            assert allowed.any(), (matcher.error, self.tokenizer.decode(token_ids))
            if not planned and rng.random() < 0.6:
                planned = self.ids_of(rng.choice(markers).replace("$name", rng.choice(names)))[:-1]
            if not (planned and allowed[planned[0]]):
                planned = rng.choices(range(len(allowed)), allowed * weights)
            token_ids.append(planned.pop(0))
            matcher.advance(token_ids[-1:])
        ended_by = "stop_id" if matcher.has_ended else "length"
        choice = self.fold(prepared, self.as_tokens(token_ids, ended_by))
        # The parser follows to the end, and finds every call whole that the grammar does.
        assert len(choice.tokens) == len(token_ids), self.tokenizer.decode(token_ids)
        assert (choice.finished.reason != "length") == matcher.has_ended, choice.calls
        return choice

    def _start(self, prepared):
        return self.source.grammars.start(prepared.job.constraint, prepared.job.stop_ids)

    def _allowed(self, matcher):
        mask = np.zeros(matcher.num_mask_words, np.uint32)
        matcher.fill_mask(mask, may_stop=True, banned_ids=())
        return np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.source.vocab_size] > 0


def family_model(name, tokenizer=None):
    return ScriptedModel(source_of(name), tokenizer=tokenizer)


def splits_of(text, num_random=3):
    """Whole, one character at a time, and at random."""
    yield [text]
    yield list(text)
    for seed in range(num_random):
        cuts = sorted(random.Random(seed).choices(range(len(text) + 1), k=len(text) // 5))
        yield [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
