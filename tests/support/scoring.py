"""Logprobs of a text's tokens, from us and from the oracle."""

import random

import numpy as np

from tests.support.checkpoints import VOCAB_SIZE, auto_class
from tokenmill import LLM, SamplingParams
from tokenmill.backends.base import BackendConfig, ForwardBatch, StateBatch
from tokenmill.backends.cache_layout import CacheLayout
from tokenmill.backends.formats import plan_formats
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.checkpoints.locate import locate, locate_adapter
from tokenmill.core.config import ModelConfig
from tokenmill.models.adapters import AdapterBinder
from tokenmill.models.families import describe


def random_ids(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, VOCAB_SIZE) for _ in range(length)]


TOKEN_IDS = random_ids(600)  # three spans of keys


def our_scores(llm, token_ids):
    (output,) = llm.generate([token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    pairs = zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([logprobs[token_id].logprob for token_id, logprobs in pairs])


def score_errors(expected, model, token_ids=TOKEN_IDS, **settings):
    with LLM(model, **{"threads": 1} | settings) as llm:
        return np.abs(our_scores(llm, token_ids) - expected)


def reference_scores(
    model, token_ids=TOKEN_IDS, change=lambda spec: spec, context=None, adapter=None
):
    """From the numpy backend, which needs neither torch nor the extension."""
    checkpoint = locate(ModelConfig(model=str(model)), vet=lambda checkpoint: None)
    spec = change(describe(checkpoint.read_config(), context))
    tensors = checkpoint.open_tensors(spec.optional_prefix)
    config = backend_config(spec.bind(tensors), tensors, len(token_ids))
    backend = ReferenceBackend(config)
    writes, state_pages = page_writes(config), backend.info.state_pages
    backend.allocate_cache(len(writes) + state_pages)
    batch = forward_batch(token_ids, 0, writes, len(writes) + np.arange(state_pages))
    if adapter:
        found = locate_adapter(str(adapter), config.settings)
        batch.adapters = [AdapterBinder(spec, config.model, tensors).bind(found)]
    backend.forward(batch)
    logits = backend.logits[:-1] - backend.logits[:-1].max(1, keepdims=True)
    return logits[range(len(logits)), token_ids[1:]] - np.log(np.exp(logits).sum(1))


def backend_config(model, tensors, context, **settings):
    settings = ModelConfig(model="", max_num_seqs=1, threads=1, **settings)
    return BackendConfig(
        model=model,
        formats=plan_formats(model, tensors, settings),
        cache=CacheLayout.plan(model.caches, context),
        open_tensors=lambda: tensors,
        settings=settings,
        context=context,
    )


def page_writes(config):
    """They give slot 0 a whole context in every group, in pages of 16 tokens."""
    entries = np.ndindex(len(config.cache.windows), -(-config.context // 16))
    return [(0, *entry, page) for page, entry in enumerate(entries)]


def forward_batch(token_ids, first_position, writes, state_pages=()):
    arrays = token_ids, [0, len(token_ids)], [first_position], [0], writes, [], []
    states = StateBatch(*(np.array(own, np.int32) for own in ([state_pages], [len(token_ids)], [])))
    return ForwardBatch(*(np.array(values, np.int32) for values in arrays), states=states)


def oracle_scores(model, token_ids, alter=lambda oracle: None):
    import torch
    import transformers

    oracle = auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        alter(oracle)
    return model_scores(oracle, token_ids)


def model_scores(oracle, token_ids, **inputs):
    import torch

    ids = torch.tensor(token_ids)
    with torch.no_grad():
        logprobs = oracle.eval()(ids[None], **inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].numpy()
