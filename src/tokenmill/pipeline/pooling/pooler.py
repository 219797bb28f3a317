"""An embedder's, reranker's or classifier's text handling."""

from dataclasses import dataclass
from typing import Self

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.models.layers.encoder import Encoder, LogitScore
from tokenmill.models.options import Options
from tokenmill.pipeline.input.template_source import find_chat_format
from tokenmill.pipeline.pooling.inputs import PlainEncoder
from tokenmill.pipeline.pooling.settings import TextSettings
from tokenmill.pipeline.pooling.templated import QWEN3_RERANKER_TEMPLATE, TemplateEncoder
from tokenmill.pipeline.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Pooler:
    model: Encoder
    settings: TextSettings
    plain: PlainEncoder
    templated: TemplateEncoder | None
    max_model_len: int
    truncates: bool  # unless a request says otherwise
    weight_format: str = ""  # once they are loaded

    @classmethod
    def load(
        cls,
        config: ModelConfig,
        checkpoint: Checkpoint,
        model: Encoder,
        tokenizer: Tokenizer | None,
    ) -> Self:
        if tokenizer is None:
            raise LoadError(f"{config.model} has no tokenizer. Name one with --tokenizer.")
        settings, templated = TextSettings.read(checkpoint, model.max_positions), None
        if settings.messages or config.chat_template:
            if (
                chat_format := find_chat_format(checkpoint, tokenizer, config.chat_template)
            ) is None:
                raise LoadError(f"{config.model} lacks its chat template. Set --chat-template.")
            templated = TemplateEncoder(
                tokenizer, chat_format.source, settings.messages or Options({})
            )
        elif not checkpoint.read_modules() and any(isinstance(x, LogitScore) for x in model.head):
            templated = TemplateEncoder(tokenizer, QWEN3_RERANKER_TEMPLATE, Options({}))
        return cls(
            model=model,
            settings=settings,
            plain=PlainEncoder(tokenizer, settings.is_lower_case),
            templated=templated,
            max_model_len=config.max_model_len or settings.max_tokens,
            truncates=config.truncate,
        )

    @property
    def dimensions(self) -> int:
        """Of a vector."""
        return min(self.settings.dimensions or self.model.output_size, self.model.output_size)
