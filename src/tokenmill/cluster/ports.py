"""Keeps Ray Serve's own gRPC port off the interfaces that Ray does not use."""

from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def listen_only_on_node_address() -> None:
    """Call it in a deployment's constructor. Serve opens the port right after that.

    Serve hard-codes `[::]` and has no setting for it. A private Ray's node address is loopback.
    """
    host = ray.util.get_node_ip_address()

    def add_port(server: Any, address: str) -> Any:
        own = f"[{host}]" if ":" in host else host
        return add_port_to_grpc_server(server, address.replace("[::]", own))

    replica.add_port_to_grpc_server = add_port
