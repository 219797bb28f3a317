import asyncio
import functools

import pytest

from tokenmill.pipeline.output.pacing import CALLS_PER_TURN, paced_calls


def test_a_burst_runs_in_order_and_lets_others_in():
    async def main():
        ran, counts = [], [0]
        for number in range(100):
            paced_calls()(functools.partial(ran.append, number))
        while len(ran) < 100:
            await asyncio.sleep(0)
            counts.append(len(ran))
            assert counts[-1] - counts[-2] <= CALLS_PER_TURN and len(counts) < 100
        assert ran == list(range(100))

    asyncio.run(main())


def test_no_call_from_other_threads_is_lost():
    async def main():
        call, arrived = paced_calls(), asyncio.Queue()

        def post():
            for number in range(5000):
                call(functools.partial(arrived.put_nowait, number))

        await asyncio.gather(*(asyncio.to_thread(post) for _ in range(3)))
        async with asyncio.timeout(60):
            return sorted([await arrived.get() for _ in range(15_000)])

    assert asyncio.run(main()) == sorted([*range(5000)] * 3)


def test_a_closed_loop_refuses_every_call():
    async def main():
        return paced_calls()

    call = asyncio.run(main())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="closed"):
            call(print)
