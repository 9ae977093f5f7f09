import contextlib
import os
import socket
import subprocess

from allocscope.nomad.consul_sockets import Source, connections, listening_ports


def test_lists_the_ports_of_the_given_processes_only():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        assert server.getsockname()[1] in listening_ports([os.getpid()])
        assert listening_ports([other.pid]) == set()
    assert listening_ports([other.pid]) == set()


def test_counts_connections_by_source_and_state_on_a_dual_stack_listener():
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        )
        port = server.getsockname()[1]
        for source in ("127.0.0.1", "127.0.0.1", "127.0.0.1", "127.0.0.2"):
            client = stack.enter_context(
                socket.create_connection(("127.0.0.1", port), source_address=(source, 0))
            )
            accepted = stack.enter_context(server.accept()[0])
        client.close()
        assert accepted.recv(1) == b""
        assert connections([port]) == {
            Source("127.0.0.1", "established"): 3,
            Source("127.0.0.2", "close-wait"): 1,
        }
