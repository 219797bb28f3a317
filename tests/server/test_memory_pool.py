"""The pool and the workers, apart from any server."""

import threading

import hypothesis
import pytest
from hypothesis import strategies as st

from tokenmill.core.errors import OverloadedError
from tokenmill.core.memory_pool import MemoryPool
from tokenmill.core.workers import Workers

KIB, MIB = 2**10, 2**20
POOL_BYTES, MAX_BYTES = 16 * MIB, 40 * MIB
SIZES = st.sampled_from([64 * KIB, 256 * KIB, MIB, 3 * MIB, 5 * MIB, MAX_BYTES])


def take(pool, *sizes):
    """A new allocation, and the future of the last size. It must get the others at once."""
    allocation = pool.open()
    for num_bytes in sizes[:-1]:
        assert pool.try_resize(allocation, num_bytes)
    return allocation, pool.grow(allocation, allocation.num_bytes, sizes[-1], may_refuse=True)


@hypothesis.settings(derandomize=True, max_examples=100, deadline=None)
@hypothesis.given(
    st.lists(st.lists(SIZES, min_size=1, max_size=4), min_size=1, max_size=20), st.randoms()
)
def test_requests_that_grow_and_shrink_all_finish_within_the_bound(plans, random):
    pool = MemoryPool(POOL_BYTES)
    requests = [{"allocation": pool.open(), "plan": plan, "waits": None} for plan in plans]
    while requests:
        ready = [each for each in requests if not each["waits"] or each["waits"].done()]
        assert ready, "a deadlock"
        hangs_up = random.random() < 0.05
        request = random.choice(requests if hangs_up else ready)
        allocation, plan = request["allocation"], request["plan"]
        if hangs_up or not plan:
            pool.close(allocation)
            requests = [each for each in requests if each is not request]
        elif not pool.try_resize(allocation, num_bytes := plan.pop()):
            assert num_bytes > allocation.num_bytes
            request["waits"] = pool.grow(
                allocation, allocation.num_bytes, num_bytes, may_refuse=False
            )
        sizes = [each["allocation"].num_bytes for each in requests]
        assert pool.used_bytes == sum(sizes) <= 1.5 * POOL_BYTES + max(sizes, default=0)
    assert pool.num_waiting == 0


@pytest.mark.parametrize("large_bytes", [MIB, 5 * MIB, MAX_BYTES])
def test_a_small_request_never_waits_for_larger_ones(large_bytes):
    pool = MemoryPool(POOL_BYTES)
    for _ in range(100):
        take(pool, large_bytes)
    assert pool.num_waiting > 80
    assert all(take(pool, 64 * KIB)[1].done() for _ in range(64))


def test_a_large_request_is_not_starved_by_later_ones():
    pool = MemoryPool(POOL_BYTES)
    running = [take(pool, MIB)[0] for _ in range(13)]
    _, granted = take(pool, MAX_BYTES)
    assert not granted.done()
    pool.close(running.pop(0))
    _, later = take(pool, MIB)
    assert granted.done() and not later.done()


def test_costly_waiters_leave_the_smallest_class_free_and_their_number_is_bounded():
    pool = MemoryPool(POOL_BYTES)
    with pytest.raises(OverloadedError, match="--request-memory-pool"):
        for _ in range(200):
            take(pool, 64 * KIB, MAX_BYTES)
    assert pool.num_waiting == POOL_BYTES / 2 / (64 * KIB)
    assert all(take(pool, 64 * KIB)[1].done() for _ in range(63))


def test_smaller_work_goes_first_and_cancelled_work_never_runs():
    group, order = Workers().group_for(10**9), []
    has_started, may_end = threading.Event(), threading.Event()
    group.submit(lambda: has_started.set() or may_end.wait(), 10**9)
    assert has_started.wait(60)
    futures = [group.submit(lambda n=n: order.append(n), n * 10**9) for n in (3, 1, 4, 2)]
    assert futures.pop(2).cancel()
    may_end.set()
    for future in futures:
        future.result(60)
    assert order == [1, 2, 3]
