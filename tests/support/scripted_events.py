"""A model that answers with given events, to test a dialect's translation and nothing else."""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

from tokenmill.core.events import CallPiece, Delta, Finished, Started
from tokenmill.core.jobs import Stats

CALLS = [
    Delta(0, 0, "", (), reasoning="Two "),
    Delta(0, 0, "Let me", (), reasoning="cities."),
    Delta(0, 0, " see.", (), calls=[CallPiece(0, "", "a", "weather"), CallPiece(0, '{"city"')]),
    Delta(0, 0, "", (), calls=[CallPiece(0, ': "Oslo"}'), CallPiece(1, "{}", "b", "weather")]),
    Finished(0, 0, "tool_calls", None, num_reasoning_tokens=2, num_unlisted_tokens=9),
]
CUT_OFF = [
    Delta(0, 0, "", (), calls=[CallPiece(0, '{"ci', "a", "weather")]),
    Finished(0, 0, "length", None),
]


def say(text):
    return [Delta(0, 0, text, ()), Finished(0, 0, "stop", None)]


@dataclass
class ScriptedEvents:
    script: list = field(default_factory=list)  # the events after `Started`; an error is raised
    requests: list = field(default_factory=list)
    queued_s: float = 0  # before the first event
    name = base_name = origin = "scripted"
    commit = None
    tasks = ("chat",)
    reads_images = False
    is_accepted = True
    source = SimpleNamespace(is_healthy=True, stats=Stats(), max_model_len=512)

    def prepare(self, request, previous, **ids):
        self.requests.append(request)
        return request

    def generate(self, requests, max_running, watch):
        return self

    async def async_events(self, keeps_tokens=True):
        await asyncio.sleep(self.queued_s)
        yield Started(0, [1, 2, 3], num_cached_tokens=2, seed=0)
        for event in self.script:
            if isinstance(event, Exception):
                raise event
            yield event

    def close(self):
        pass
