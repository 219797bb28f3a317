"""How the models of one process share its cores."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import DEADLINE_S, serve_in_thread, wait_until
from tokenmill.backends.cpu_scheduler import CpuScheduler
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


def race(cores, clock, step_s_by_share, duration_s):
    """Everyone steps as often as they may. Returns the seconds that each got."""
    end_s, got_s = clock.now_s + duration_s, dict.fromkeys(step_s_by_share, 0)
    has_begun = threading.Event()

    def keep_stepping(share):
        while clock.now_s < end_s:
            with cores.turn(share):
                if not has_begun.is_set():
                    wait_until(lambda: all(own.is_waiting or own is share for own in got_s))
                    has_begun.set()
                assert sum(other.is_running for other in got_s) == 1
                got_s[share] += step_s_by_share[share]
                clock.now_s += step_s_by_share[share]
        clock.now_s += 1  # so that nobody keeps a place for it

    with ThreadPoolExecutor(len(got_s)) as pool:
        list(pool.map(keep_stepping, got_s))
    return list(got_s.values())


def test_turns_go_by_time_and_not_by_steps():
    clock = Clock()
    cores = CpuScheduler(4, clock)
    # Short enough that a model still keeps its place after another's step.
    small, large = race(cores, clock, {cores.join(4): 2**-13, cores.join(4): 2**-9}, 2**-3)
    assert abs(small - large) <= 2 * 2**-9


def test_time_spent_idle_is_not_saved_up():
    clock = Clock()
    cores = CpuScheduler(4, clock)
    early, late = cores.join(4), cores.join(4)
    race(cores, clock, {early: 2**-9}, 1)
    early_s, late_s = race(cores, clock, {early: 2**-9, late: 2**-9}, 2**-3)
    assert abs(early_s - late_s) <= 3 * 2**-9


def test_models_whose_threads_fit_run_side_by_side():
    cores, meeting = CpuScheduler(4), threading.Barrier(2)

    def step(share):
        with cores.turn(share):
            meeting.wait(DEADLINE_S)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, [cores.join(1), cores.join(3)]))


def test_two_busy_models_never_compute_at_once(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cpu.backend.CPU_SCHEDULER", CpuScheduler(2))
    computing, crowds = [], []

    class Watched:
        def __init__(self, program):
            self.program, self.use_adapters = program, program.use_adapters

        def run(self, *arrays):
            computing.append(self)
            time.sleep(0.001)
            crowds.append(len(computing))
            self.program.run(*arrays)
            computing.remove(self)

    def generate(name):
        loaded = load(ModelConfig(model=str(tiny(name)), threads=2, speculation="off"))
        loaded.backend._program = Watched(loaded.backend._program)
        with serve_in_thread(loaded.model) as server:
            both_loaded.wait(DEADLINE_S)
            server.complete(prompt=[5], max_tokens=50, ignore_eos=True)

    both_loaded = threading.Barrier(2)
    tiny("llama"), tiny("gpt2")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(generate, ["llama", "gpt2"]))
    assert crowds == [1] * 100
