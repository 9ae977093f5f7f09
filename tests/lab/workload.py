"""What the lab's tasks do, each action returning the caller's own account of it.

The distribution's Python runs this file, so it uses the standard library alone. `ACTION [JSON keywords]`
does one action and prints the result; the action `serve` does others on request (see puppet.py).
"""

import ctypes
import json
import os
import resource
import socket
import sys
import threading
import time

CLONE_NEWNET = 0x40000000
SYS_CLONE3 = 435
SIGCHLD = 17

connections = {}
kept = []


class CountingSocket(socket.socket):
    sent = received = 0

    def sendall(self, data):
        super().sendall(data)
        self.sent += len(data)

    def recv_into(self, *arguments):
        count = super().recv_into(*arguments)
        self.received += count
        return count

    def take_counts(self):
        counts = {"sent": self.sent, "received": self.received}
        self.sent = self.received = 0
        return counts


def connect(name="main", host="127.0.0.1", port=8500, network=None):
    """`network` is the path of a network namespace, which only the serving thread joins."""
    if network:
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    connections[name] = CountingSocket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    connections[name].connect((host, port))


def disconnect(name="main"):
    connections.pop(name).close()


def send(path, method="GET", body="", headers=(), name="main"):
    """The head and the body go in separate segments, as most clients send them."""
    length = [f"Content-Length: {len(body.encode())}"] if body else []
    head = "\r\n".join([f"{method} {path} HTTP/1.1", "Host: consul", *headers, *length, "", ""])
    connections[name].sendall(head.encode())
    connections[name].sendall(body.encode())
    return connections[name].sent


def receive(name="main"):
    import http.client

    with http.client.HTTPResponse(connections[name]) as reply:
        reply.begin()
        chunked = reply.chunked
        reply.read()
    index = reply.getheader("X-Consul-Index")
    return {"code": reply.status, "chunked": chunked, "index": index, **connections[name].take_counts()}


def request(path, times=1, name="main", **options):
    replies = []
    for _ in range(times):
        start = time.perf_counter()
        send(path, name=name, **options)
        replies.append({**receive(name), "seconds": time.perf_counter() - start})
    return replies


def send_raw(hex, name="main"):
    """Send any bytes, and read until the other side hangs up."""
    connections[name].sendall(bytes.fromhex(hex))
    while connections[name].recv_into(bytearray(65536)):
        pass
    counts = connections[name].take_counts()
    disconnect(name)
    return counts


def poll_consul(period=5):
    """What every executor did before Nomad 0.6, for ever."""
    connect()
    while True:
        print(json.dumps(request("/v1/agent/services") + request("/v1/agent/checks")), flush=True)
        time.sleep(period)


def _own_file(path):
    """A relative path lies in the task's own directory, under any driver."""
    return os.path.join(os.environ.get("NOMAD_TASK_DIR", "."), path)


def sync(path, fsyncs=0, fdatasyncs=0):
    """Returns the seconds spent in the calls."""
    seconds = 0
    with open(_own_file(path), "ab", buffering=0) as file:
        for call in [os.fsync] * fsyncs + [os.fdatasync] * fdatasyncs:
            file.write(b"x" * 4096)
            start = time.perf_counter()
            call(file)
            seconds += time.perf_counter() - start
    return seconds


def list_directory(path="/proc", times=1):
    for _ in range(times):
        os.listdir(path)


def list_in_small_reads(path="/proc"):
    """One listing, in many reads. Returns how many."""
    directory, buffer, reads = os.open(path, os.O_RDONLY), ctypes.create_string_buffer(256), 0
    while ctypes.CDLL(None).getdents64(directory, buffer, len(buffer)) > 0:
        reads += 1
    os.close(directory)
    return reads


def open_files(paths):
    """Returns how many of them opened."""
    opened = 0
    for path in paths:
        try:
            os.close(os.open(path, os.O_RDONLY))
            opened += 1
        except OSError:
            pass
    return opened


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def spin(share=1.0):
    """Use this share of one core, for ever."""
    while True:
        start = time.monotonic()
        burn(0.1 * share)
        time.sleep(max(0, start + 0.1 - time.monotonic()))


def fork_children(count, seconds=0.0, scans=0, at_once=1):
    """Children that burn CPU, list /proc and exit, without ever calling exec."""
    for _ in range(count // at_once):
        children = [_fork(lambda: (burn(seconds), list_directory(times=scans))) for _ in range(at_once)]
        for child in children:
            os.waitpid(child, 0)


def _fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def daemonize(socket_name):
    """Fork twice into a new session, and serve from there."""
    os.waitpid(_fork(lambda: (os.setsid(), _fork(lambda: serve(socket_name)))), 0)


def scan_as_pid(pid, scans):
    """List /proc in a child that has exactly this PID. Needs a process with one thread."""
    wanted = ctypes.c_int(pid)
    clone_args = (ctypes.c_uint64 * 10)(0, 0, 0, 0, SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1)
    child = ctypes.PyDLL(None).syscall(SYS_CLONE3, clone_args, ctypes.c_size_t(ctypes.sizeof(clone_args)))
    if child == 0:
        list_directory(times=scans)
        os._exit(0)
    return os.waitpid(child, 0)[0] if child > 0 else None


def hold_memory(megabytes):
    kept.append(b"x" * (megabytes << 20))


def write_and_read_back(path, megabytes):
    """Both reach the disk: the file is synced, and dropped from the page cache in between."""
    with open(_own_file(path), "w+b", buffering=0) as file:
        for _ in range(megabytes):
            file.write(os.urandom(1 << 20))
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        file.read()
    os.unlink(_own_file(path))


def usage():
    """By getrusage, of this process and the children that it has waited for."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {
        "cpu": sum(each.ru_utime + each.ru_stime for each in both),
        "read": sum(each.ru_inblock for each in both) * 512,
        "written": sum(each.ru_oublock for each in both) * 512,
    }


def execute(argv, env=None, wait=True):
    """Returns the exit status and the output or, without waiting, the PID."""
    import subprocess

    child = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not wait:
        kept.append(child)
        return child.pid
    output = child.communicate()[0]
    return {"status": child.returncode, "output": output, "pid": child.pid}


def serve(socket_name):
    """One action a connection, each in a thread, on an abstract socket of the lab's network."""

    def answer(peer):
        with peer, peer.makefile("rw") as stream:
            action, keywords = json.loads(stream.readline())
            try:
                reply = {"result": globals()[action](**keywords)}
            except Exception as error:
                reply = {"error": repr(error)}
            print(json.dumps(reply), file=stream)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{socket_name}")
        listener.listen()
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]]).start()


def ping():
    return True


if __name__ == "__main__":
    action, *keywords = sys.argv[1:3]
    print(json.dumps(globals()[action](**json.loads(keywords[0] if keywords else "{}"))))
