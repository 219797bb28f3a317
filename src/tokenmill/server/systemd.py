"""Tells systemd that the server is ready, and then that it is alive, as sd_notify(3) specifies."""

import os
import socket
import threading
import time
from collections.abc import Callable


def report_ready(is_alive: Callable[[], bool]) -> None:
    """Does nothing outside a unit of Type=notify. With WatchdogSec, silence brings a restart."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    _send(address, b"READY=1")
    if timeout_us := int(os.environ.get("WATCHDOG_USEC", 0)):
        arguments = (address, is_alive, timeout_us / 1e6 / 4)
        threading.Thread(target=_beat, args=arguments, name="tokenmill-beat", daemon=True).start()


def _beat(address: str, is_alive: Callable[[], bool], interval_s: float) -> None:
    while True:
        if is_alive():
            _send(address, b"WATCHDOG=1")
        time.sleep(interval_s)


def _send(address: str, message: bytes) -> None:
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto(message, address)
