"""What sentence-transformers runs after a model, as its modules.json lists it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.core.errors import LoadError
from tokenmill.models.layers.encoder import Dense, Encoder, Normalization
from tokenmill.models.ops import Activation
from tokenmill.models.options import Options
from tokenmill.models.packed_ops import Pooling
from tokenmill.models.weights import Norm

# In the order in which their results are joined: the name, the older flag, and our name.
_MODES: Sequence[tuple[str, str, Pooling]] = (
    ("cls", "cls_token", "first"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)
_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "none",
    "GELU": "gelu",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
    "Tanh": "tanh",
}


class Module(NamedTuple):
    kind: str  # its class's name
    path: str
    options: Options


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """Those after the transformer."""
    modules = []
    for kind, path in checkpoint.read_modules():
        name = f"{path}/config.json"
        if kind == "Transformer" and not path:
            continue
        if kind in ("Pooling", "Dense") and not checkpoint.read_json(name):
            raise LoadError(f"{checkpoint.folder / name} is missing. Download or save it there.")
        if kind not in ("Dropout", "Transformer"):
            modules.append(Module(kind, path, Options(checkpoint.read_json(name), origin=name)))
    return modules


def apply_modules(encoder: Encoder, modules: Sequence[Module]) -> Encoder:
    for module in modules:
        match module.kind:
            case "Pooling" if module is modules[0] and not encoder.labels:
                encoder = _with_pooling(encoder, module.options)
            case "Dense" if _can_follow(encoder, modules):
                encoder = _with_dense(encoder, module)
            case "LayerNorm" if _can_follow(encoder, modules):
                norm = Norm(f"{module.path}/norm", encoder.output_size, "layer", 1e-5)
                encoder = replace(encoder, head=(*encoder.head, Normalization(norm)))
            case "Normalize" if _can_follow(encoder, modules):
                encoder = replace(encoder, is_normalized=True)
            case _:
                raise LoadError(
                    f"modules.json has {module.kind:.40} where Tokenmill cannot run it. Choose a "
                    "model with Pooling, then any Dense and LayerNorm modules, then Normalize."
                )
    return encoder


def _can_follow(encoder: Encoder, modules: Sequence[Module]) -> bool:
    return modules[0].kind == "Pooling" and not encoder.is_normalized


def _with_pooling(encoder: Encoder, options: Options) -> Encoder:
    modes = [mode for _, flag, mode in _MODES if options.flag(f"pooling_mode_{flag}", False)]
    if given := options.values.get("pooling_mode"):
        names = given if isinstance(given, list) else [given]
        by_name = {name: mode for name, _, mode in _MODES}
        modes = options.with_values(pooling_mode=names).choices("pooling_mode", by_name, len(names))
    pooling: tuple[Pooling, ...] = tuple(modes) or ("mean",)
    size = encoder.hidden_size * len(pooling)
    return replace(encoder, pooling=pooling, output_size=size, is_normalized=False)


def _with_dense(encoder: Encoder, module: Module) -> Encoder:
    options, size = module.options, module.options.count("out_features")
    activation = str(options.values.get("activation_function", "Tanh")).rpartition(".")[2]
    options = options.with_values(activation_function=activation)
    has_residual = options.flag("use_residual", False)
    dense = Dense(
        f"{module.path}/linear",
        encoder.output_size,
        size,
        options.choice("activation_function", _ACTIVATIONS),
        options.flag("bias", True),
        has_residual,
        f"{module.path}/residual" if has_residual and size != encoder.output_size else None,
    )
    is_score = options.values.get("module_output_name") == "scores"
    labels = tuple(f"LABEL_{id}" for id in range(size)) if is_score else encoder.labels
    return replace(encoder, head=(*encoder.head, dense), output_size=size, labels=labels)
