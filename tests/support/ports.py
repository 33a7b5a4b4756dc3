"""Loopback ports for the servers that tests start as child processes."""

import socket
import time


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def wait_for_port(port, child):
    while True:
        assert child.poll() is None, f"the server exited with status {child.returncode}"
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.05)
