"""Made-up allocations, and a state.db that holds them: written as bbolt writes, page reuse included."""

import fcntl
import os
import struct
import uuid
import weakref
from bisect import bisect
from datetime import UTC, datetime
from itertools import accumulate, islice

import msgspec

SECRET = "s3cr3t-never-shown"
NODE_ID = "00000000-aaaa-bbbb-cccc-000000000001"
LONG_AGO = 1_700_000_000
encode = msgspec.msgpack.encode


def alloc_id(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def allocation(number, job="web", *, tasks=("main",), parent="", type="service", job_fields=None, **fields):
    """In the form that state.db and the API share, with a secret wherever Nomad has one."""
    namespace = fields.setdefault("Namespace", "default")
    group = {
        "Name": "group",
        "Count": 1,
        "Meta": None,
        "Tasks": [
            {"Name": name, "Driver": "exec", "Env": {"PASSWORD": SECRET}, "Templates": None} for name in tasks
        ],
    }
    resources = {name: {"Cpu": {"CpuShares": 100}, "Memory": {"MemoryMB": 64}} for name in tasks}
    return {
        "ID": alloc_id(number),
        "JobID": job,
        "TaskGroup": "group",
        "NodeID": NODE_ID,
        "NodeName": "worker",
        "ClientStatus": "pending",
        "DesiredStatus": "run",
        "CreateIndex": 1,
        "ModifyIndex": 1,
        "SignedIdentities": dict.fromkeys(tasks, SECRET),
        "AllocatedResources": {"Tasks": resources},
        "Job": {
            "ID": job,
            "Namespace": namespace,
            "ParentID": parent,
            "Type": type,
            "TaskGroups": [group],
            "Meta": {"password": SECRET},
            "Payload": "x" * 1500,
            **(job_fields or {}),
        },
        **fields,
    }


def listed(record, ended_at=None):
    """The allocation as the API lists it: running, or complete since then."""
    finished = datetime.fromtimestamp(ended_at, UTC).isoformat() if ended_at else "0001-01-01T00:00:00Z"
    state = {"State": "dead" if ended_at else "running", "FinishedAt": finished}
    states = dict.fromkeys(record["AllocatedResources"]["Tasks"], state)
    return record | {"ClientStatus": "complete" if ended_at else "running", "TaskStates": states}


def task_bucket(state="running", ended_at=LONG_AGO, restarts=0, events=()):
    # Go's binary time, which Nomad writes as a string though it is not UTF-8.
    seconds = int(ended_at) + 62_135_596_800 if state == "dead" else 0
    finished = msgspec.Raw(b"\xaf\x01" + struct.pack(">qih", seconds, 0, -1))
    events = [{"Type": "Received", "Details": {"x": SECRET * 60}}, *events]
    task_state = {"Events": events, "FinishedAt": finished, "Restarts": restarts, "State": state}
    return {b"local_state": encode({"Env": SECRET * 230}), b"task_state": encode(task_state)}


def bucket(record, state="running", **task_options):
    tasks = [task["Name"] for task in record["Job"]["TaskGroups"][0]["Tasks"]]
    return {b"alloc": encode({"Alloc": record})} | {
        f"task-{name}".encode(): task_bucket(state, **task_options) for name in tasks
    }


class StateFile:
    """Change `allocations` (ids to buckets; a bucket is a dict), then `commit`. It holds Nomad's lock."""

    def __init__(self, directory, page_size=4096, version=b"3", node_id=NODE_ID):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "client-id").write_text(node_id)
        self.path = directory / "state.db"
        self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        self.close = weakref.finalize(self, os.close, self.fd)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        self.page_size, self.version = page_size, version
        self.allocations = {}
        self.txid = -1
        self._page_count = 2
        self._free = []
        # (path, content) to first page: what the last commit can reach.
        self._nodes = {}
        self.commit()
        self.commit()

    def put(self, record, state="running", **task_options):
        self.allocations[record["ID"]] = bucket(record, state, **task_options)

    def commit(self, *, finish=True):
        """Without `finish` it stops before the meta page, as a crash would."""
        self._next = {}
        top = {} if self.version is None else {b"meta": {b"version": self.version}}
        if self.allocations:
            top[b"allocations"] = {key.encode(): value for key, value in self.allocations.items()}
        root = self._write_tree((), self._items((), top))
        if not finish:
            return
        for key in self._nodes.keys() - self._next.keys():
            self._free += range(self._nodes[key], self._nodes[key] + self._length(key[1]))
        self._free.sort()
        self._nodes = self._next
        self.txid += 1
        write_meta(self.fd, self.txid, root, self._page_count, self.page_size)

    def _items(self, path, content):
        items = []
        for key, value in sorted(content.items()):
            if isinstance(value, bytes):
                items.append((key, value, 0))
                continue
            inner = self._items((*path, key), value)
            if not any(flag for *_, flag in inner) and len(inline := leaf(inner)) < self.page_size // 4:
                items.append((key, bytes(16) + inline, 1))
            else:
                items.append((key, struct.pack("QQ", self._write_tree((*path, key), inner), 0), 1))
        return items

    def _write_tree(self, path, items):
        level = [(part and part[0][0], self._write_node(path, leaf(part))) for part in self._split(items)]
        while len(level) > 1:
            parts = [level[at : at + 40] for at in range(0, len(level), 40)]
            level = [(part[0][0], self._write_node(path, branch(part))) for part in parts]
        return level[0][1]

    def _split(self, items):
        """As bbolt does: half a page to a leaf, yet two items at least, and three left for the last."""
        ends = list(accumulate((16 + len(key) + len(value) for key, value, _ in items), initial=0))
        start = 0
        while len(items) - start > 4 and 16 + ends[-1] - ends[start] >= self.page_size:
            half_full = bisect(ends, ends[start] + self.page_size // 2 - 16) - 1
            end = min(max(half_full, start + 2), len(items) - 3)
            yield items[start:end]
            start = end
        yield items[start:]

    def _length(self, node):
        return -(-len(node) // self.page_size)

    def _write_node(self, path, node):
        first = self._nodes.get((path, node))
        if first is None:
            first = self._allocate(self._length(node))
            write_page(self.fd, first, node, self.page_size)
        self._next[path, node] = first
        return first

    def _allocate(self, length):
        """The lowest run of free pages, or else new ones."""
        for at, (first, last) in enumerate(
            zip(self._free, islice(self._free, length - 1, None), strict=False)
        ):
            if last - first == length - 1:
                del self._free[at : at + length]
                return first
        self._page_count += length
        return self._page_count - length


def leaf(items):
    elements, data = [], bytearray()
    for number, (key, value, flag) in enumerate(items):
        elements.append(
            struct.pack("IIII", flag, 16 * (len(items) - number) + len(data), len(key), len(value))
        )
        data += key + value
    return struct.pack("QHHI", 0, 2, len(items), 0) + b"".join(elements) + data


def branch(children):
    elements, data = [], b""
    for number, (key, page) in enumerate(children):
        elements.append(struct.pack("IIQ", 16 * (len(children) - number) + len(data), len(key), page))
        data += key
    return struct.pack("QHHI", 0, 1, len(children), 0) + b"".join(elements) + data


def write_page(fd, page_id, node, page_size=4096):
    length = -(-len(node) // page_size)
    page = struct.pack("Q", page_id) + node[8:12] + struct.pack("I", length - 1) + node[16:]
    os.pwrite(fd, page.ljust(length * page_size, b"\0"), page_id * page_size)


def write_meta(fd, txid, root, page_count, page_size=4096, version=2):
    body = struct.pack("IIIIQQQQQ", 0xED0CDAED, version, page_size, 0, root, 0, 2**64 - 1, page_count, txid)
    checksum = 0xCBF29CE484222325
    for byte in body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    page = struct.pack("QHHI", txid % 2, 4, 0, 0) + body + struct.pack("Q", checksum)
    os.pwrite(fd, page.ljust(page_size, b"\0"), txid % 2 * page_size)
