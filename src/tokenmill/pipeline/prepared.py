"""What the input side hands to the output side."""

from dataclasses import dataclass

from tokenmill.core.jobs import Job
from tokenmill.core.request import Request
from tokenmill.pipeline.reply_structure import ReplyStructure


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check."""

    request: Request
    job: Job
    prompt_text: str | None  # as it was sent, if it was text and none of it was cut
    structure: ReplyStructure | None = None  # None if the whole reply is the answer
