"""A script that runs a private Ray, prints its address, and ends it when its own input closes.

That happens however its parent ends. Left to themselves, Ray's agents would stay for a minute.
"""

import contextlib
import os
import shutil
import sys
import threading
from pathlib import Path

import psutil

_OBJECT_STORE_BYTES = 256 * 2**20  # only very large messages pass through it
_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # or replicas would yield to any other work
    # Ray shares the replicas' cores, and nobody reads its own metrics.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}


def start(folder: str) -> str:
    # Unless its home has this file, Ray asks the clouds' metadata addresses where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_ENVIRONMENT, HOME=folder)
    import ray

    context = ray.init(
        "local",
        num_cpus=0,  # or it would start an idle worker for each
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    return str(context.address_info["gcs_address"])


def end_with_input(folder: str) -> None:
    sys.stdin.read()
    stopped: set[psutil.Process] = set()
    # All are stopped before any is killed, so that none can leave an orphan.
    while running := _find_ray_processes() - stopped:
        stopped |= running
        for process in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
    for process in stopped:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(stopped), timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


def _find_ray_processes() -> set[psutil.Process]:
    """Our descendants. Those whose parent has crashed are still in the session that we lead."""
    found = set(psutil.Process().children(recursive=True))
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == os.getpid():
                found.add(psutil.Process(pid))
    return found


def main(folder: str) -> None:
    """Ray runs under a child, since it ends the process that started it if its head crashes."""
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for whatever Ray prints
    if os.fork():
        answer.close()
        end_with_input(folder)
        return
    with contextlib.suppress(BrokenPipeError), answer:
        try:
            print("address", start(folder), file=answer)
        except Exception as error:
            print("error", error, file=answer)
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1])
