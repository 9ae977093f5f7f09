"""Does one thing as fast as it can, under a given command name. Runs as a program inside a lab.

`flood.py NAME ACTION COUNT` does it COUNT times. The action `time` takes lines of `ACTION BATCH_SIZE`,
and answers each with the CPU nanoseconds of one repetition in the quickest tenth of COUNT batches.
"""

import ctypes
import functools
import os
import resource
import socket
import struct
import subprocess
import sys
import time
import weakref
from pathlib import Path

# This file runs by its path, in an interpreter that looks nowhere else.
sys.path.append(str(Path(__file__).parents[2]))
from tests.lab import lender

REQUEST = b"GET /v1/agent/services HTTP/1.1\r\nHost: consul\r\nUser-Agent: flood\r\n\r\n"
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


def own_listener(port):
    """Every flood has one at an address made from its PID."""
    address = f"127.1.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
    return (lender.borrow if port == 8500 else lender.listen)(address, port)


def connect_to(listener):
    caller = socket.socket()
    caller.connect(listener.getsockname())
    return caller, listener.accept()[0]


def connected_pair(port):
    with own_listener(port) as listener:
        return connect_to(listener)


def exchange(caller, server):
    caller.send(REQUEST)
    server.recv(4096)
    server.send(REPLY)
    caller.recv(4096)


def round_trip(port):
    return functools.partial(exchange, *connected_pair(port))


def brief_connection(port):
    listener = own_listener(port)

    def once():
        caller, server = connect_to(listener)
        with server, caller:
            exchange(caller, server)
            # A reset leaves no port waiting.
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    return once


def bulk_transfer(port):
    caller, server = connected_pair(port)
    block, room = bytes(65536), bytearray(65536)
    return lambda: (caller.sendall(block), server.recv_into(room, len(room), socket.MSG_WAITALL))


def scan():
    return lambda: os.listdir("/proc")


def start_scan():
    """Reads only the first entry, so that the length of the process list does not drown the probe's cost."""
    room, read = ctypes.create_string_buffer(24), ctypes.PyDLL(None).getdents64

    def once():
        directory = os.open("/proc", os.O_RDONLY)
        read(directory, room, len(room))
        os.close(directory)

    return once


def sync():
    """Of a file with nothing to write, on the file system of the working directory."""
    descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY)
    return lambda: os.fsync(descriptor)


def write_to_null():
    descriptor = os.open("/dev/null", os.O_WRONLY)
    return lambda: os.write(descriptor, b"x")


def write_to_file(*, grows):
    """A page at a time, buffered, to a file of 256 KB on the file system of the working directory."""
    descriptor, page = os.open(".", os.O_TMPFILE | os.O_WRONLY), bytes(4096)
    os.write(descriptor, 64 * page)
    once = (lambda: os.write(descriptor, page)) if grows else (lambda: os.pwrite(descriptor, page, 0))
    weakref.finalize(once, os.close, descriptor)
    return once


def open_and_close(path):
    return lambda: os.close(os.open(path, os.O_RDONLY))


def spawn():
    return lambda: os.waitpid(os.posix_spawn("/bin/busybox", ["true"], {}), 0)


ACTIONS = {
    "consul": lambda: round_trip(8500),
    "fsync": sync,
    "scan": scan,
    "scan-start": start_scan,
    "proc-open": lambda: open_and_close("/proc/1/comm"),
    "spawn": spawn,
    "getppid": lambda: os.getppid,
    "write": write_to_null,
    "append": lambda: write_to_file(grows=True),
    "overwrite": lambda: write_to_file(grows=False),
    "open": lambda: open_and_close("/dev/null"),
    "round-trip": lambda: round_trip(7000),
    "connection": lambda: brief_connection(7001),
    "consul-connection": lambda: brief_connection(8500),
    "bulk": lambda: bulk_transfer(7000),
}
COUNTERS = {
    "consul": "consul_requests_total",
    "fsync": "fsyncs_total",
    "scan": "proc_scans_total",
    "proc-open": "proc_opens_total",
}


def hold_connections(count):
    """Each makes one request, and all stay open until standard input ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with lender.borrow("127.0.0.1", 8500) as listener:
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


def cpu_nanoseconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time_ns() + 1e9 * (children.ru_utime + children.ru_stime)


def time_batch(once, size):
    start = cpu_nanoseconds()
    for _ in range(size):
        once()
    return (cpu_nanoseconds() - start) / size


def main(name, action, count):
    Path("/proc/self/comm").write_text(name)
    if action == "hold":
        hold_connections(count)
    elif action == "time":
        for timed, size in map(str.split, sys.stdin):
            once = ACTIONS[timed]()
            print(sorted(time_batch(once, int(size)) for _ in range(count))[count // 10], flush=True)
    else:
        time_batch(ACTIONS[action](), count)


def command(name, action, count):
    return [sys.executable, "-IS", __file__, name, action, str(count)]


def on_two_cores(lab, agent, action, count):
    """Run two floods named "flood". Returns the scrapes made meanwhile, and one made afterwards."""
    floods = [lab.spawn(command("flood", action, count), stdout=subprocess.DEVNULL) for _ in range(2)]
    scrapes = []
    while any(each.poll() is None for each in floods):
        scrapes.append(agent.scrape())
    assert [each.returncode for each in floods] == [0, 0]
    return [*scrapes, agent.scrape()]


if __name__ == "__main__":
    main(*sys.argv[1:3], int(sys.argv[3]))
