"""The process that drives one of several GPUs. `Workers` starts it."""

import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn


def main(connection_descriptor: int, lifeline_descriptor: int) -> NoReturn:
    """Ends without cleaning up, since that would wait for collectives that cannot finish."""
    os.set_inheritable(connection_descriptor, False)
    os.set_inheritable(lifeline_descriptor, False)
    threading.Thread(target=_end_with_server, args=[lifeline_descriptor], daemon=True).start()
    try:
        _serve(Connection(connection_descriptor), lifeline_descriptor)
    except EOFError:
        pass  # the server has gone
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _end_with_server(lifeline_descriptor: int) -> None:
    os.read(lifeline_descriptor, 1)
    os._exit(0)


def _serve(connection: Connection, lifeline_descriptor: int) -> None:
    # Only now, so that the server's end is noticed during these slow imports too.
    import torch

    from tokenmill.backends.cuda.device import open_device
    from tokenmill.backends.cuda.failures import explaining_gpu_errors
    from tokenmill.backends.cuda.model_runner import STEP_METHODS, open_runner
    from tokenmill.core.errors import EngineStoppedError, LoadError

    rank, store_path, config = connection.recv()
    gpu = open_device(rank.index)
    for library in ("GLOO", "NCCL"):  # the GPUs are in one machine, so listen to no other
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "nccl" if gpu.device.type == "cuda" else "gloo",
        store=torch.distributed.FileStore(str(store_path), rank.count),
        rank=rank.index,
        world_size=rank.count,
    )
    try:
        with explaining_gpu_errors(is_loading=True):
            runner = open_runner(gpu, rank, config)
        while True:
            method, arguments, wants_answer = connection.recv()
            with explaining_gpu_errors(is_loading=method not in STEP_METHODS):
                answer = getattr(runner, method)(*arguments)
            if wants_answer:
                connection.send(answer)
    except LoadError as error:
        connection.send(error)
    except EngineStoppedError as error:  # the server may be sending, or idle, and not listening
        os.write(lifeline_descriptor, str(error).encode())
    threading.Event().wait()  # to be killed, once the server has read it


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
