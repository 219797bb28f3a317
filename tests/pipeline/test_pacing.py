import asyncio

import pytest

from tokenmill.pipeline.output.pacing import CALLS_PER_TURN, Inbox


def open_inbox():
    return Inbox(10**6, pytest.fail)


def test_a_burst_wakes_readers_in_order_and_lets_others_in():
    async def main():
        woken, counts = [], [0]
        inboxes = [open_inbox() for _ in range(100)]
        for number, inbox in enumerate(inboxes):
            inbox.wait().add_done_callback(lambda _, number=number: woken.append(number))
            inbox.put(None)
        assert inboxes[0].is_loop_behind
        while len(woken) < 100:
            await asyncio.sleep(0)
            counts.append(len(woken))
            assert counts[-1] - counts[-2] <= CALLS_PER_TURN and len(counts) < 100
        assert woken == list(range(100)) and not inboxes[0].is_loop_behind

    asyncio.run(main())


def test_no_item_from_other_threads_is_lost():
    async def main():
        inbox, arrived = open_inbox(), []

        def post():
            for number in range(5000):
                inbox.put(number)

        posting = asyncio.gather(*(asyncio.to_thread(post) for _ in range(3)))
        async with asyncio.timeout(60):
            while len(arrived) < 15_000:
                while not inbox.items:
                    await inbox.wait()
                arrived.append(inbox.items.popleft())
        await posting
        return sorted(arrived)

    assert asyncio.run(main()) == sorted([*range(5000)] * 3)


def test_only_too_many_unread_items_are_reported():
    async def main():
        reports = []
        inbox = Inbox(2, reports.append)
        for number in range(3):
            assert not reports
            inbox.put(number)
            await inbox.wait()
        return reports

    assert asyncio.run(main()) == [[0, 1, 2]]


def test_a_closed_loop_refuses_every_item():
    async def main():
        return open_inbox()

    inbox = asyncio.run(main())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="closed"):
            inbox.put(None)
