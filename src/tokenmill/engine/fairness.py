"""Who goes first: the policy by which clients and their requests share slots and steps.

Clients share evenly, whatever priorities they ask for. Within a client, a lower priority goes
first, and requests of one priority share evenly. Whoever has waited longest gets a regular turn.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from tokenmill.engine.sequence import Sequence

# A small request is a few streams or a short prompt. Beside one, the large requests together get
# the rows that take about `_LARGE_SHARE_S`. Below the minimum, a step would mostly wait for memory.
_SMALL_TOKENS = 128
_SMALL_SEQUENCES = 16
_LARGE_SHARE_S = 0.1
_MIN_LARGE_TOKENS = 32
# One in so many contended steps, and one in so many admissions, goes by waiting time alone.
TURN_PERIOD = 8
# A request that has lost its last running sequence this often keeps it, as long as another can go.
_MAX_SETBACKS = 2

_ticks = itertools.count()


@dataclass(eq=False)
class Client:
    num_running: int = 0  # sequences
    queue: dict["Request", None] = field(default_factory=dict)  # least recently admitted first
    admitted_at: int = field(default_factory=_ticks.__next__)
    num_overtakes: int = 0  # admissions since its longest-waiting request had one


@dataclass(eq=False)
class Request:
    """The jobs that have one client, request id and priority."""

    client: Client
    priority: int
    served_at: int  # the last contended step in which it got tokens
    num_setbacks: int = 0  # since one of its sequences last finished
    running: dict[Sequence, None] = field(default_factory=dict)  # oldest first
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)

    @property
    def demand(self) -> int:
        """The tokens that its running sequences could compute now."""
        num_tokens = 0
        for sequence in self.running:  # faster than sum() for one, which is the rule
            if not sequence.missing_tiles:
                num_tokens += len(sequence.token_ids) - sequence.num_computed_tokens
        return num_tokens


class TokenSharer:
    def __init__(self, max_step_tokens: int) -> None:
        self.num_contended_steps = 0
        self.large_tokens = self._max_step_tokens = max_step_tokens

    def record_step(self, num_tokens: int, duration_s: float) -> None:
        if num_tokens >= _MIN_LARGE_TOKENS and duration_s > 0:
            self.large_tokens = max(
                int(num_tokens * _LARGE_SHARE_S / duration_s), _MIN_LARGE_TOKENS
            )

    def share(self, requests: Iterable[Request]) -> dict[Request, int]:
        """How many of the next step's tokens each gets."""
        demands = {request: demand for request in requests if (demand := request.demand)}
        if sum(demands.values()) <= min(self.large_tokens, self._max_step_tokens):
            return demands
        small = {
            request: demand
            for request, demand in demands.items()
            if demand <= _SMALL_TOKENS and len(request.running) <= _SMALL_SEQUENCES
        }
        budget = self._max_step_tokens
        if num_small_tokens := sum(small.values()):
            budget = min(budget, num_small_tokens + max(self.large_tokens, num_small_tokens))
        if sum(demands.values()) <= budget:
            return demands

        self.num_contended_steps = step = self.num_contended_steps + 1
        grants = Counter[Request]()

        def grant(request: Request, limit: int) -> int:
            if num_tokens := min(demands[request] - grants[request], limit):
                grants[request] += num_tokens
                request.served_at = step
            return num_tokens

        def rank(request: Request) -> tuple[float, ...]:
            """Large ones go shortest first, for the best mean, and in every other step in turn."""
            is_stream = request in small and demands[request] <= len(request.running)
            size = demands[request] if request in small or step % 2 else math.inf
            return not is_stream, request.priority, size, request.served_at

        if step % TURN_PERIOD == 0:
            oldest = min(demands, key=lambda request: request.served_at)
            budget -= grant(oldest, max((budget - num_small_tokens) // 2, -(-budget // 8)))
        by_client: dict[Client, list[Request]] = {}
        for request in sorted(demands, key=rank):
            by_client.setdefault(request.client, []).append(request)
        # What one client does not need goes to those that need more.
        by_need = sorted(
            by_client.values(), key=lambda own: sum(demands[r] - grants[r] for r in own)
        )
        for num_served, own in enumerate(by_need):
            others = budget - -(-budget // (len(by_need) - num_served))
            for request in own:
                budget -= grant(request, budget - others)
        return grants


def admission_order(clients: Iterable[Client], refused: Container[Client]) -> Iterator[Request]:
    """Requests with a waiting sequence. One that is given a slot comes up again in its turn.

    A client has no more turns once the caller has put it among the `refused`.
    """
    heaps: dict[Client, list[tuple[float, int, int, Request]]] = {}
    longest_waiting: dict[Client, Request | None] = {}
    for client in (client for client in clients if client.queue):
        first = longest_waiting[client] = next((r for r in client.queue if not r.running), None)
        overdue = first if client.num_overtakes >= TURN_PERIOD else None
        heaps[client] = sorted(
            (
                -math.inf if request is overdue else request.priority,
                len(request.running),
                place,
                request,
            )
            for place, request in enumerate(client.queue)
        )
    while heaps:
        client = min(heaps, key=lambda client: (client.num_running, client.admitted_at))
        *_, place, request = heapq.heappop(heaps[client])
        num_running = len(request.running)
        yield request
        if len(request.running) > num_running:
            client.admitted_at = next(_ticks)
            if request is longest_waiting[client]:
                longest_waiting[client], client.num_overtakes = None, 0
            elif longest_waiting[client]:
                client.num_overtakes += 1
            if request.waiting:
                heapq.heappush(heaps[client], (request.priority, num_running + 1, place, request))
        if not heaps[client] or client in refused:
            del heaps[client]


def choose_victim(requests: Iterable[Request], claimant: Request | None = None) -> Sequence | None:
    """The newest sequence of the request that holds most beyond its share.

    `requests` come newest first. For a `claimant` that waits, only a clear excess is taken back.
    """

    def is_spared(request: Request) -> bool:
        return request.num_setbacks >= _MAX_SETBACKS and len(request.running) == 1

    def has_excess(request: Request) -> bool:
        if claimant is None:
            return True
        if is_spared(request):
            return False
        if request.client is not claimant.client:
            return request.client.num_running > claimant.client.num_running + 1
        may_yield = request.priority >= claimant.priority or not claimant.running
        return may_yield and len(request.running) > len(claimant.running) + 1

    victim = max(
        filter(has_excess, requests),
        key=lambda r: (not is_spared(r), r.client.num_running, r.priority, len(r.running)),
        default=None,
    )
    return next(reversed(victim.running)) if victim else None
