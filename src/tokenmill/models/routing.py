"""The options that every mixture of experts has."""

from tokenmill.models.options import Options
from tokenmill.models.spec import RouterConfig

_MAX_EXPERTS = 1024


def read_routing(options: Options, experts_key: str, default_num_experts: int) -> RouterConfig:
    """transformers also takes, and may write, `num_local_experts` for each family's own key."""
    key = experts_key if experts_key in options else "num_local_experts"
    num_experts = options.count(key, default_num_experts, most=_MAX_EXPERTS)
    return RouterConfig(
        num_experts=num_experts,
        num_chosen=options.count("num_experts_per_tok", 8, most=num_experts),
        is_normalized=options.flag("norm_topk_prob", False),
    )
