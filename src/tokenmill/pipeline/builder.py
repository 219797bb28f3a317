"""Loads a checkpoint's text handling, and joins it to any source of tokens."""

import functools
import logging
from dataclasses import dataclass
from typing import Self

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import UnsupportedModelError
from tokenmill.core.jobs import TokenSource
from tokenmill.core.settings import merge
from tokenmill.models.vision import describe_tower
from tokenmill.models.vision.tower import Tower
from tokenmill.pipeline.input.chat_template import ChatTemplate
from tokenmill.pipeline.input.defaults import GenerationDefaults
from tokenmill.pipeline.input.images.reader import ImageReader
from tokenmill.pipeline.input.prompts import PromptEncoder
from tokenmill.pipeline.input.template_source import find_chat_format
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.pooling.pooler import Pooler
from tokenmill.pipeline.special_tokens import ids_of
from tokenmill.pipeline.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PipelineBuilder:
    """Loaded before the source, so that its faults are reported before any weight is read."""

    config: ModelConfig
    commit: str | None
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    tool_template: ChatTemplate | None  # for chats with tools; most often the same
    defaults: GenerationDefaults

    @classmethod
    def load(cls, config: ModelConfig, checkpoint: Checkpoint, vocab_size: int) -> Self:
        tokenizer = Tokenizer.load(checkpoint)
        if tokenizer is None:
            logger.warning("%s has no tokenizer: prompts must be token ids.", config.model)
        chat_format = find_chat_format(checkpoint, tokenizer, config.chat_template)
        if chat_format and chat_format.name:
            logger.info("Chat format: %s, built in.", chat_format.name)
        template = tool_template = None
        if chat_format and tokenizer:
            load_template = functools.partial(
                ChatTemplate,
                named_tokens=tokenizer.named_tokens,
                tool_call_parser=config.tool_call_parser,
                default_kwargs=config.default_chat_template_kwargs,
                content_format=config.chat_template_content_format,
                opening=checkpoint.opening_messages,
            )
            template = tool_template = load_template(chat_format.source)
            if chat_format.tool_source:
                tool_template = load_template(chat_format.tool_source)
        stop_tokens = chat_format.stop_tokens if chat_format else ()
        defaults = GenerationDefaults.load(config, checkpoint, tokenizer, vocab_size, stop_tokens)
        return cls(config, checkpoint.commit, tokenizer, template, tool_template, defaults)

    @property
    def tool_format_name(self) -> str | None:
        return self.tool_template.tool_format.name if self.tool_template else None

    def find_tower(self, checkpoint: Checkpoint) -> Tower | None:
        """The vision tower that the checkpoint describes, if it is wanted and can be used."""
        config = self.config
        if config.language_model_only or self.tokenizer is None:
            return None
        processor = merge(checkpoint.read_processor_config(), config.mm_processor_kwargs or {})
        try:
            tower = describe_tower(checkpoint.read_vision_config(), processor)
            if tower and len(ids_of(self.tokenizer, tower.marker, tower.placeholder)) < 2:
                raise UnsupportedModelError("Its tokenizer has no tokens for images.")
        except UnsupportedModelError as error:
            logger.warning("This model will read only text. %s", error)
            return None
        return tower

    def prompt_encoder(
        self, vocab_size: int, max_model_len: int, tower: Tower | None = None
    ) -> PromptEncoder:
        images = None
        if tower and self.tokenizer:
            images = ImageReader(tower, self.tokenizer, self.config)
        return PromptEncoder(
            self.tokenizer,
            self.template,
            vocab_size=vocab_size,
            max_model_len=max_model_len,
            allow_control_tokens=self.config.allow_control_tokens,
            truncate=self.config.truncate,
            tool_template=self.tool_template,
            images=images,
        )

    def join(
        self, source: TokenSource, pooler: Pooler | None = None, tower: Tower | None = None
    ) -> Pipeline:
        """`tower` is the one that the source runs."""
        config = self.config
        return Pipeline(
            source,
            self.tokenizer,
            self.prompt_encoder(source.vocab_size, source.max_model_len, tower),
            self.defaults,
            name=config.served_model_name or config.model,
            origin=config.model,
            commit=self.commit,
            pooler=pooler,
        )
