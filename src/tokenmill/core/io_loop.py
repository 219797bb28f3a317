"""One event loop, on a thread of its own, for the connections that uvicorn does not serve.

gRPC's asyncio layer has one poller for the process, which several loops would fight over.
"""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

_Result = TypeVar("_Result")

io_loop: asyncio.AbstractEventLoop = new_event_loop()
_thread = threading.Thread(target=io_loop.run_forever, name="tokenmill-io", daemon=True)
_thread.start()


def is_io_thread() -> bool:
    return threading.current_thread() is _thread


def wait_for(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs it on the loop, from any other thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, io_loop).result()
