"""Assembles a model whose tokens come from another server."""

import asyncio
import contextlib
from dataclasses import replace

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.locate import locate_tokenizer
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.io_loop import wait_for
from tokenmill.core.settings import flag
from tokenmill.pipeline.builder import PipelineBuilder
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.upstreams.address import Address
from tokenmill.upstreams.openai import connect_openai
from tokenmill.upstreams.source import Upstream
from tokenmill.upstreams.transport import Connection
from tokenmill.upstreams.triton import connect_triton

_ANY_VOCAB_SIZE = 2**31  # until the tokenizer has told
# These choose how a model runs, which is the upstream's affair.
_ENGINE_SETTINGS = (
    "load_format", "dtype", "quantization", "kernels", "kv_cache_memory", "kv_cache_dtype",
    "replicas", "max_replicas", "ray_address", "enable_lora", "lora_modules", "prefix_cache_dir",
)  # fmt: skip


def connect(config: ModelConfig) -> tuple[Pipeline, str]:
    """The model, and what runs it, in a sentence."""
    address = Address.parse(config)
    _refuse_idle_settings(config, address)
    if config.tokenizer is None:
        raise LoadError("To front a server, give --tokenizer the hub id or folder of its model.")
    checkpoint = locate_tokenizer(config)
    text = PipelineBuilder.load(config, checkpoint, _ANY_VOCAB_SIZE)
    if text.tokenizer is None:
        raise LoadError(f"{config.tokenizer} has no tokenizer. Give --tokenizer one that has.")

    connection = wait_for(_open(address, config, _context_of(checkpoint)))
    source = Upstream(address, connection, text.tokenizer, text.defaults.end_ids)
    named = replace(config, served_model_name=config.served_model_name or connection.model_name)
    route = f"{address.host} over {connection.transport.name}"
    summary = f"Upstream: {route}. Layout: {connection.layout.name}."
    return replace(text, config=named).join(source), summary


def _refuse_idle_settings(config: ModelConfig, address: Address) -> None:
    others = ["upstream_model"] if address.is_triton else ["upstream_tensors", "upstream_layout"]
    for name in (*_ENGINE_SETTINGS, *others):
        if getattr(config, name) != getattr(ModelConfig, name):
            raise LoadError(f"{flag(name)} does not apply to this upstream server. Leave it out.")


async def _open(address: Address, config: ModelConfig, checkpoint_context: int) -> Connection:
    async with contextlib.AsyncExitStack() as cleanup:
        try:
            async with asyncio.timeout(address.timeout_s):
                if address.is_triton:
                    connection = await connect_triton(address, config, cleanup)
                else:
                    connection = await connect_openai(address, config.upstream_model, cleanup)
        except LoadError:
            raise
        except Exception as error:  # of the upstream's making, or of a user's layout
            raise LoadError(
                f"{address.explain(error)} Check the URL, and that the server is ready."
            ) from None
        context = config.max_model_len or connection.max_model_len or checkpoint_context
        if not context:
            raise LoadError("Nothing says how long the model's context is. Give --max-model-len.")
        if context > (connection.max_model_len or context):
            raise LoadError(
                f"--max-model-len is {context}, but the upstream server takes only "
                f"{connection.max_model_len} tokens. Lower it or leave it out."
            )
        cleanup.pop_all()
    return replace(connection, max_model_len=context)


def _context_of(checkpoint: Checkpoint) -> int:
    """Or 0. The family may be one that we cannot run."""
    settings = checkpoint.read_json("config.json")
    settings |= settings.get("text_config") or {}
    context = settings.get("max_position_embeddings") or settings.get("n_positions")
    return context if isinstance(context, int) else 0
