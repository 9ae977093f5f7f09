"""Lends out listening sockets. Run as a stand-in for Consul, it lets any program play Consul's end."""

import contextlib
import functools
import socket

ADDRESS = "\0consul-listeners"


def listen(host, port):
    dual = {"family": socket.AF_INET6, "dualstack_ipv6": True} if ":" in host else {}
    return socket.create_server((host, port), **dual)


def borrow(host, port):
    """A listener of the stand-in's, or of this process's own if none runs."""
    with socket.socket(socket.AF_UNIX) as lender, contextlib.suppress(ConnectionRefusedError):
        lender.connect(ADDRESS)
        lender.sendall(f"{host} {port}".encode())
        return socket.socket(fileno=socket.recv_fds(lender, 1, 1)[1][0])
    return listen(host, port)


if __name__ == "__main__":
    kept = functools.cache(listen)
    # One is open from the start, by which an allocscope that starts later finds this process.
    with listen("127.0.0.1", 8300), socket.create_server(ADDRESS, family=socket.AF_UNIX) as borrowers:
        print("ready", flush=True)
        while True:
            with borrowers.accept()[0] as borrower:
                host, port = borrower.recv(100).decode().split()
                socket.send_fds(borrower, [b"!"], [kept(host, int(port)).fileno()])
