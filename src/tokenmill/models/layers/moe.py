"""A mixture of experts."""

from dataclasses import dataclass, replace

from tokenmill.models.layers.base import Scope
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import Experts, Matmul, MixExperts, Op, RouterConfig
from tokenmill.models.options import Options
from tokenmill.models.weights import Vector

_MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class Moe:
    """Under `module` are the router, `gate`, and each expert's weights, in `experts.N`."""

    routing: RouterConfig
    expert: Mlp
    module: str = "mlp"
    selection_bias: str | None = None  # a tensor under `module`
    shared: Mlp | None = None  # every token passes it as well

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        if self.shared:
            residual = self.shared.forward(x, scope, residual)
        module, expert, count = self.module, self.expert, self.routing.num_experts
        # Experts that were stored stacked have the same names in every family.
        if f"{scope.prefix}mlp.experts.0.gate_up_proj.weight" in scope.tensors:
            module, expert = "mlp", replace(expert, up=("gate_up_proj",), down="down_proj")
        scope = scope.nested(f"{module}.")
        router = scope.matrix(("gate",), (count,), expert.hidden_size, role="router")
        bias = Vector(scope.prefix + self.selection_bias, count) if self.selection_bias else None
        pairs = (expert.matrices(scope.nested(f"experts.{i}.")) for i in range(count))
        inputs, outputs = zip(*pairs, strict=True)
        experts = Experts(self.routing, bias, inputs, outputs, expert.activation)
        return MixExperts(x, Matmul(x, router), experts, residual)


def read_routing(options: Options, experts_key: str, default_num_experts: int) -> RouterConfig:
    """transformers also takes, and may write, `num_local_experts` for each family's own key."""
    key = experts_key if experts_key in options else "num_local_experts"
    num_experts = options.count(key, default_num_experts, most=_MAX_EXPERTS)
    return RouterConfig(
        num_experts=num_experts,
        num_chosen=options.count("num_experts_per_tok", 8, most=num_experts),
        is_normalized=options.flag("norm_topk_prob", False),
    )
