"""A mixture of experts."""

from dataclasses import dataclass, replace

from tokenmill.models.layers.base import Linear, Scope
from tokenmill.models.layers.mlp import Mlp
from tokenmill.models.ops import Experts, Matmul, MixExperts, Multiply, Op, RouterConfig
from tokenmill.models.options import Options
from tokenmill.models.weights import Vector

_MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class Moe:
    """Under `module` are the router, and each expert's weights, in `experts.N`."""

    routing: RouterConfig
    expert: Mlp
    module: str = "mlp"
    router: str = "gate"
    has_router_bias: bool = False
    selection_bias: str | None = None  # a tensor under `module`
    expert_scales: str | None = None  # the same
    shared: Mlp | None = None  # every token passes it as well
    shared_gate: str | None = None  # a module with one output, whose sigmoid weighs `shared`

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        if self.shared and self.shared_gate:
            gate = scope.matrix((self.shared_gate,), (1,), self.shared.hidden_size, role="router")
            residual = Multiply(self.shared.forward(x, scope), Matmul(x, gate), "sigmoid", residual)
        elif self.shared:
            residual = self.shared.forward(x, scope, residual)
        return self.mix(x, self.route(x, scope), scope, residual)

    def route(self, x: Op, scope: Scope, width: int | None = None) -> Op:
        """The router's logits. By default, `x` is as wide as the experts' inputs."""
        router = self.locate(scope)[0].matrix(
            (self.router,),
            (self.routing.num_experts,),
            width or self.expert.hidden_size,
            role="router",
            has_bias=self.has_router_bias,
        )
        return Matmul(x, router)

    def mix(self, x: Op, logits: Op, scope: Scope, residual: Op | None = None) -> Op:
        (scope, expert), count = self.locate(scope), self.routing.num_experts
        bias, scales = (
            Vector(scope.prefix + name, count) if name else None
            for name in (self.selection_bias, self.expert_scales)
        )
        pairs = (expert.matrices(scope.nested(f"experts.{i}.")) for i in range(count))
        inputs, outputs = zip(*pairs, strict=True)
        experts = Experts(self.routing, bias, inputs, outputs, expert.activation, scales)
        return MixExperts(x, logits, experts, residual)

    def locate(self, scope: Scope) -> tuple[Scope, Mlp]:
        """Experts that were stored stacked have the same names in every family."""
        own = f"{self.module}." if self.module else ""
        for module in (own, "mlp."):
            if f"{scope.prefix}{module}experts.0.gate_up_proj.weight" in scope.tensors:
                stacked = replace(self.expert, up=("gate_up_proj",), down="down_proj")
                return scope.nested(module), stacked
        return scope.nested(own), self.expert


@dataclass(frozen=True)
class LatentMoe:
    """The routed experts work on narrower rows. The router and the shared MLP take whole ones."""

    moe: Moe
    down: Linear
    up: Linear

    def forward(self, x: Op, scope: Scope, residual: Op | None = None) -> Op:
        if self.moe.shared:
            residual = self.moe.shared.forward(x, scope, residual)
        logits = self.moe.route(x, scope, self.down.input_size)
        mixed = self.moe.mix(self.down.forward(x, scope), logits, scope)
        return self.up.forward(mixed, scope, residual)


def read_routing(options: Options, experts_key: str, default_num_experts: int) -> RouterConfig:
    """transformers also takes, and may write, `num_local_experts` for each family's own key."""
    key = experts_key if experts_key in options else "num_local_experts"
    num_experts = options.count(key, default_num_experts, most=_MAX_EXPERTS)
    return RouterConfig(
        num_experts=num_experts,
        num_chosen=options.count("num_experts_per_tok", 8, most=num_experts),
        is_normalized=options.flag("norm_topk_prob", False),
    )


def read_grouped_routing(options: Options, default_num_experts: int) -> RouterConfig:
    """DeepSeek's: sigmoid scores, and experts of the best groups only."""
    routing = read_routing(options, "n_routed_experts", default_num_experts)
    num_groups = options.count("n_group", 1)
    num_chosen_groups = options.count("topk_group", 1, most=num_groups)
    group_size, remainder = divmod(routing.num_experts, num_groups)
    options.require(
        remainder == 0 and routing.num_chosen <= num_chosen_groups * group_size,
        "n_group must divide n_routed_experts, and topk_group groups hold num_experts_per_tok",
    )
    options.require(num_groups == 1 or group_size > 1, "n_group must leave two experts to a group")
    return replace(
        routing,
        scoring="sigmoid",
        scale=options.number("routed_scaling_factor", 1),
        num_groups=num_groups,
        num_chosen_groups=num_chosen_groups,
    )
