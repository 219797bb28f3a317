"""The classifiers that transformers puts on a model."""

from dataclasses import replace
from typing import Literal

from tokenmill.models.layers.decoder import Block
from tokenmill.models.layers.encoder import Dense, Encoder
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import Pooling

_MAX_LABELS = 2**20


def classified_unit(options: Options) -> Literal["Sequence", "Token"] | None:
    architectures = str(options.values.get("architectures"))
    if "ForSequenceClassification" in architectures:
        return "Sequence"
    return "Token" if "ForTokenClassification" in architectures else None


def with_classifier(
    encoder: Encoder,
    options: Options,
    layers: Block = (),
    module: str = "classifier",
    pooling: Pooling = "first",
    token_layers: Block = (),
    has_bias: bool = True,
) -> Encoder:
    """If the config asks for one. `layers` come before `module`, where sequences are classified."""
    if (unit := classified_unit(options)) is None:
        return encoder
    names = options.section("id2label").values
    count = len(names) or options.count("num_labels", 2, most=_MAX_LABELS)
    encoder = replace(
        encoder,
        output_size=count,
        labels=tuple(str(names.get(str(id), f"LABEL_{id}")) for id in range(count)),
        is_multi_label=options.values.get("problem_type") == "multi_label_classification",
    )
    last = Dense(module, encoder.hidden_size, count, has_bias=has_bias)
    if unit == "Sequence":
        return replace(encoder, pooling=(pooling,), head=(*layers, last))
    last = replace(last, module=module.partition(".")[0], has_bias=True)
    return replace(encoder, pooling=(), head=(*token_layers, last))
