"""Lends out listening sockets. Run as a stand-in for Consul, it lets any program play Consul's end."""

import contextlib
import functools
import socket

ADDRESS = "\0consul-listeners"


def listen(host, port, protocol=0):
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, port))
    listener.listen()
    return listener


def borrow(host, port, protocol=0):
    """A listener of the stand-in's, or of this process's own if none runs."""
    with socket.socket(socket.AF_UNIX) as lender, contextlib.suppress(ConnectionRefusedError):
        lender.connect(ADDRESS)
        lender.sendall(f"{host} {port} {protocol}".encode())
        return socket.socket(fileno=socket.recv_fds(lender, 1, 1)[1][0])
    return listen(host, port, protocol)


if __name__ == "__main__":
    kept = functools.cache(listen)
    # One is open from the start, by which an allocscope that starts later finds this process.
    with listen("127.0.0.2", 8501), socket.create_server(ADDRESS, family=socket.AF_UNIX) as borrowers:
        print("ready", flush=True)
        while True:
            with borrowers.accept()[0] as borrower:
                host, *numbers = borrower.recv(100).decode().split()
                socket.send_fds(borrower, [b"!"], [kept(host, *map(int, numbers)).fileno()])
