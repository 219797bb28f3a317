"""One run of several workloads against one server."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.progress import Progress

from tokenmill.cli.bench.client import Client
from tokenmill.cli.bench.local import Description, LocalServer
from tokenmill.cli.bench.workloads import CROWD, FIXED, SOLO, Result, Workload, measure, poisson

logger = logging.getLogger(__name__)

# Without given rates, arrivals come at these shares of what the crowd workload sustains.
_POISSON_LOADS = (0.3, 0.6, 0.9)
_MAX_REPEATED_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Plan:
    workloads: Sequence[str]
    num_repeats: int = 3
    arrival_rates: Sequence[float] = ()
    num_arrivals: int = 16
    model: str | None = None
    api_key: str | None = None


@dataclass
class Report:
    model: str
    server: Description | None  # None for a URL
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # too long for the context
    read_bytes_per_s: float | None = None
    solo_share_of_bandwidth: float | None = None


async def run_bench(target: str | LocalServer, plan: Plan, progress: Progress) -> Report:
    local = target if isinstance(target, LocalServer) else None
    if local:
        server = local.description
        client = Client(server.url, vocab_size=server.vocab_size, may_speculate=server.speculates)
    else:
        client = Client(str(target), plan.api_key)
    async with contextlib.aclosing(client):
        await client.choose_model(plan.model)
        await client.complete(16, 4)  # warms up
        run = _Run(client, progress, Report(client.model, local.description if local else None))
        for name in dict.fromkeys(plan.workloads):
            if name == "poisson":
                await run.add_poisson(plan)
            elif name == SOLO.name and local:
                await run.add_solo_beside_bandwidth(local, plan.num_repeats)
            else:
                await run.add(FIXED[name], plan.num_repeats)
    return run.report


@dataclass
class _Run:
    client: Client
    progress: Progress
    report: Report

    async def add(self, workload: Workload, num_repeats: int) -> Result | None:
        context = self.client.max_model_len
        if context and workload.num_prompt_tokens + workload.num_output_tokens > context:
            self.report.skipped.append(workload.name)
            return None
        if self.progress.disable:  # a log gets a line instead of a bar
            logger.info("Measuring %s.", workload.name)
        task = self.progress.add_task(workload.name, total=num_repeats * workload.num_requests)
        result = await measure(
            self.client,
            workload,
            num_repeats,
            on_reply=lambda: self.progress.update(task, advance=1, refresh=True),
        )
        if self.client.may_speculate and result.repeated_share > _MAX_REPEATED_SHARE:
            logger.warning(
                "In %s, %.0f%% of the text repeats although it was sampled. If the server drafts "
                "tokens, its rate is above the model's: turn its speculation off.",
                workload.name,
                100 * result.repeated_share,
            )
        self.report.results.append(result)
        return result

    async def add_solo_beside_bandwidth(self, local: LocalServer, num_repeats: int) -> None:
        # Before and after, since a shared machine's bandwidth drifts. The higher is the ceiling.
        before = local.measure_read_bandwidth()
        if solo := await self.add(SOLO, num_repeats):
            bandwidth = max(before, local.measure_read_bandwidth())
            reached = solo.tokens_per_s * local.description.bytes_read_per_token
            self.report.read_bytes_per_s = bandwidth
            self.report.solo_share_of_bandwidth = reached / bandwidth

    async def add_poisson(self, plan: Plan) -> None:
        rates = plan.arrival_rates
        if not rates:
            measured = (result for result in self.report.results if result.workload == CROWD)
            if crowd := next(measured, None) or await self.add(CROWD, 1):
                rates = [
                    load * crowd.tokens_per_s / CROWD.num_output_tokens for load in _POISSON_LOADS
                ]
        for rate in rates:
            await self.add(poisson(rate, plan.num_arrivals), 1)
