"""Claims the port, before the model is loaded, so that a busy one is reported at once."""

import errno
import resource
import socket
import ssl

from tokenmill.core.errors import LoadError
from tokenmill.core.server_config import ListenerConfig

_MACOS_OPEN_MAX = 10240  # its hard limit reads as infinite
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


def allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, highest), hard))


def check_certificate(config: ListenerConfig) -> None:
    if config.ssl_certfile is None:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
    except OSError as error:
        files = " and ".join(filter(None, (config.ssl_certfile, config.ssl_keyfile)))
        raise LoadError(
            f"Cannot serve TLS with {files}: {error.strerror}. --ssl-certfile takes a PEM "
            "certificate, and --ssl-keyfile its unencrypted private key."
        ) from error


def url_of(listener: socket.socket, is_secure: bool = False) -> str:
    """An address at which a client on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"https://{address}" if is_secure else f"http://{address}"
