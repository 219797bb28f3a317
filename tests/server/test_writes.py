import asyncio

from tokenmill.server.writes import JoinedWrites


class Transport:
    def __init__(self):
        self.writes = []
        self.is_closed = False

    def write(self, data):
        assert not self.is_closed
        self.writes.append(bytes(data))

    def close(self):
        self.is_closed = True

    abort = close

    def is_closing(self):
        return self.is_closed


def writes_after(*turns):
    """Each turn is a list of bytes to write and of methods' names."""
    transport, errors = Transport(), []

    async def run():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        joined = JoinedWrites(transport, loop)
        for turn in turns:
            for step in turn:
                joined.write(step) if isinstance(step, bytes) else getattr(joined, step)()
            await asyncio.sleep(0)

    asyncio.run(run())
    assert not errors
    return transport.writes


def test_each_turn_is_one_write():
    assert writes_after([b"a", b"b"], [], [b"c"]) == [b"ab", b"c"]


def test_a_large_write_keeps_its_place():
    large = b"x" * 2**15
    assert writes_after([b"a", large, b"b"]) == [b"a", large, b"b"]


def test_a_writer_that_never_waits_still_reaches_the_transport():
    writes = writes_after([b"x" * 100] * 1000 + ["abort"])
    assert sum(map(len, writes)) > 100_000 - 2**14


def test_closing_sends_what_is_held_and_aborting_drops_it():
    assert writes_after([b"a", "close"]) == [b"a"]
    assert writes_after([b"a", "abort"]) == []
