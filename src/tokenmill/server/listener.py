"""Claims the port, before the model is loaded, so that a busy one is reported at once."""

import errno
import socket

from tokenmill.errors import LoadError

_CURES = {
    errno.EADDRINUSE: "Stop the program that uses it, or choose another {flag}.",
    errno.EACCES: "Choose a {flag} above 1023.",
}


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Clients that connect early wait in the backlog until the server is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cure = _CURES.get(error.errno or 0, "Give --host an address of this machine.")
        cause = str(error.strerror).partition(" (while")[0]
        raise LoadError(
            f"Cannot listen on {host} port {port}: {cause}. {cure.format(flag=flag)}"
        ) from error


def url_of(listener: socket.socket) -> str:
    """An address at which a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
