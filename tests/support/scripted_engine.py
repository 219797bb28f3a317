"""Scripted replies through the real engine, with its grammars and its prefix cache."""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple

from tests.support.checkpoints import real_folder
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import Generated, Prefilled
from tokenmill.loader.load import load

CONTEXT = 32768
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


class Exchange(NamedTuple):
    prompt: str
    num_prompt_tokens: int
    num_cached_tokens: int


def save_stand_in(name, folder):
    """A real model's tokenizer and chat template, over one small layer."""
    source = real_folder(name)
    for path in filter(lambda path: path.name in _TEXT_FILES, source.iterdir()):
        shutil.copyfile(path, folder / path.name)
    real = json.loads((source / "config.json").read_text())
    config = {key: real[key] for key in ("vocab_size", "eos_token_id")} | {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def call_text(name, /, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


class ScriptedEngine:
    """Each job resumes after its scripted reply, so the engine samples only the end of the turn.

    A reply that the job's grammar does not allow fails the job.
    """

    def __init__(self, folder, **settings):
        config = ModelConfig(model=str(folder), load_format="dummy", threads=1, **settings)
        self.model = load(config).model
        self._engine, self.model.source = self.model.source, self
        self._tokenizer = self.model.prompts.tokenizer
        (self._end_id,) = self._tokenizer.encode(self._tokenizer.named_tokens["eos_token"], False)
        self.say()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def say(self, *replies):
        """One for each request. The last is repeated."""
        self._replies, self.exchanges = list(replies), []

    def submit(self, job, deliver):
        reply = self._replies.pop(0) if self._replies[1:] else self._replies[0]
        reply_ids = self._tokenizer.encode(reply, False)
        prompt = self._tokenizer.decode(job.prompt_ids)
        has_started = False

        def pass_on(update):
            nonlocal has_started
            is_first, has_started = not has_started, True
            if isinstance(update, Prefilled):
                num_cached = min(update.num_cached_tokens, len(job.prompt_ids))
                self.exchanges.append(Exchange(prompt, len(job.prompt_ids), num_cached))
                deliver(replace(update, num_cached_tokens=num_cached))
            elif isinstance(update, Generated) and update.ended_by == "stop_id":
                for token_id in reply_ids:
                    deliver(Generated(0, [token_id], [], None))
                deliver(update)
            else:
                if is_first:  # so that a stream always begins, and then fails
                    deliver(Prefilled(0, []))
                deliver(GenerationError(f"The grammar does not allow {reply!r}: {update}"))

        sampling = replace(job.sampling, temperature=0.0, logit_bias={self._end_id: 100.0})
        scripted = replace(
            job, sampling=sampling, generated_ids=[reply_ids], max_tokens=len(reply_ids) + 1
        )
        return self._engine.submit(scripted, pass_on)
