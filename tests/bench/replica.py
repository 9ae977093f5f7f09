"""The programs that an agent has attached, kept after it has ended, to be put on and taken off in an instant.

Two runs of an agent lie seconds apart, in which a machine's speed changes by more than a probe costs.
"""

import ctypes
import os
import struct
from contextlib import ExitStack, contextmanager

from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.disks import device_key
from tests.bench.measure import bpf_objects

LIBBPF = ctypes.CDLL("libbpf.so.1")
MAP_NAME = struct.Struct("24x16s")  # in struct bpf_map_info
RAW_TRACEPOINT_PROGRAM = 17


def checked(descriptor):
    if descriptor < 0:
        raise OSError(-descriptor, os.strerror(-descriptor))
    return descriptor


def name_of(map_descriptor):
    info, size = ctypes.create_string_buffer(MAP_NAME.size), ctypes.c_uint32(MAP_NAME.size)
    LIBBPF.bpf_obj_get_info_by_fd(map_descriptor, info, ctypes.byref(size))
    return MAP_NAME.unpack(info)[0].rstrip(b"\0").decode()


class Replica:
    """Of the programs on tracepoints and functions. It lasts as long as the lab."""

    def __init__(self, agent):
        def keep(descriptor):
            agent.lab.on_close(lambda: os.close(descriptor))
            return checked(descriptor)

        kinds = {each["prog_id"]: int(each["prog_type"]) for each in bpf_objects(agent.pid, "prog")}
        maps = [
            keep(LIBBPF.bpf_map_get_fd_by_id(int(each["map_id"]))) for each in bpf_objects(agent.pid, "map")
        ]
        # Any other kind of program was loaded for its one place.
        self._programs = [
            (
                link["tp_name"].strip().encode()
                if kinds[link["prog_id"]] == RAW_TRACEPOINT_PROGRAM
                else None,
                keep(LIBBPF.bpf_prog_get_fd_by_id(int(link["prog_id"]))),
            )
            for link in bpf_objects(agent.pid, "link")
            if link["link_type"].strip() in ("raw_tracepoint", "tracing")
        ]
        # As if the allocations were on the lab's disk, where a write costs the most.
        [disks] = [each for each in maps if name_of(each) == "watched_disks"]
        checked(
            LIBBPF.bpf_map_update_elem(disks, device_key(agent.lab.directory.stat().st_dev), U32.pack(1), 0)
        )

    @contextmanager
    def attached(self):
        with ExitStack() as links:
            for event, program in self._programs:
                links.callback(os.close, checked(LIBBPF.bpf_raw_tracepoint_open(event, program)))
            yield
