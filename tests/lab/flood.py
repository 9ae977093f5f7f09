"""Does one thing as fast as it can, under a given command name. Runs as a program inside a lab.

`flood.py NAME ACTION COUNT` prints the nanoseconds that each repetition took.
"""

import os
import resource
import socket
import sys
import time
from pathlib import Path

REQUEST = b"GET /v1/agent/services HTTP/1.1\r\nHost: consul\r\nUser-Agent: flood\r\n\r\n"
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


def connected_pair(port):
    # Every flood has a listener of its own, at an address made from its PID.
    address = f"127.1.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
    with socket.create_server((address, port)) as listener:
        return socket.create_connection((address, port)), listener.accept()[0]


def round_trip(port):
    caller, server = connected_pair(port)

    def once():
        caller.send(REQUEST)
        server.recv(4096)
        server.send(REPLY)
        caller.recv(4096)

    return once


def bulk_transfer(port):
    caller, server = connected_pair(port)
    block, room = bytes(65536), bytearray(65536)
    return lambda: (caller.sendall(block), server.recv_into(room, len(room), socket.MSG_WAITALL))


def scan():
    directory = os.open("/proc", os.O_RDONLY)
    return lambda: os.listdir(directory)


def in_memory(call):
    descriptor = os.memfd_create("flood")
    return lambda: call(descriptor)


def write_to_null():
    descriptor = os.open("/dev/null", os.O_WRONLY)
    return lambda: os.write(descriptor, b"x")


def open_and_close(path):
    return lambda: os.close(os.open(path, os.O_RDONLY))


def spawn():
    return lambda: os.waitpid(os.posix_spawn("/bin/busybox", ["true"], {}), 0)


ACTIONS = {
    "consul": lambda: round_trip(8500),
    "fsync": lambda: in_memory(os.fsync),
    "scan": scan,
    "proc-open": lambda: open_and_close("/proc/1/comm"),
    "spawn": spawn,
    "getppid": lambda: os.getppid,
    "write": write_to_null,
    "open": lambda: open_and_close("/dev/null"),
    "round-trip": lambda: round_trip(7000),
    "bulk": lambda: bulk_transfer(7000),
}


def hold_connections(count):
    """Each makes one request, and all stay open until standard input ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with socket.create_server(("127.0.0.1", 8500)) as listener:
        callers = []
        for _ in range(count):
            callers.append(socket.create_connection(("127.0.0.1", 8500)))
            callers[-1].send(REQUEST)
            server = listener.accept()[0]
            server.recv(4096)
            server.send(REPLY)
            callers.append(server)
    print("connected", flush=True)
    sys.stdin.read()


def main(name, action, count):
    Path("/proc/self/comm").write_text(name)
    if action == "hold":
        return hold_connections(int(count))
    once = ACTIONS[action]()
    start = time.perf_counter_ns()
    for _ in range(int(count)):
        once()
    return print((time.perf_counter_ns() - start) / int(count))


def command(name, action, count):
    return [sys.executable, "-IS", __file__, name, action, str(count)]


if __name__ == "__main__":
    main(*sys.argv[1:])
