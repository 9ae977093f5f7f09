"""Objects, maps, links and iterators. Nothing is pinned, so all of it goes when the process does."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from allocscope.errors import UserError
from allocscope.kernel.libbpf import RING_CALLBACK, libbpf, pointer, status

OBJECTS = Path(__file__).parent / "objects" / os.uname().machine
_BATCH_ROWS = 512
_ITERATOR_OPTIONS = struct.Struct("NPI4x")  # struct bpf_iter_attach_opts
_UPROBE_OPTIONS = struct.Struct("N24xP")  # struct bpf_uprobe_opts, with the name of a function
_RECURSION_MISSES = struct.Struct("208xQ")  # in struct bpf_prog_info


class Map:
    def __init__(self, handle: int, name: str) -> None:
        self.name = name
        self.fd: int = libbpf().bpf_map__fd(handle)
        self.key_size: int = libbpf().bpf_map__key_size(handle)
        self.value_size: int = libbpf().bpf_map__value_size(handle)

    def get(self, key: bytes) -> bytes | None:
        value = ctypes.create_string_buffer(self.value_size)
        return None if libbpf().bpf_map_lookup_elem(self.fd, key, value) else value.raw

    def put(self, key: bytes, value: bytes) -> bool:
        """False if it does not fit."""
        assert (len(key), len(value)) == (self.key_size, self.value_size)
        return not libbpf().bpf_map_update_elem(self.fd, key, value, 0)

    def delete(self, key: bytes) -> None:
        libbpf().bpf_map_delete_elem(self.fd, key)

    def dump(self, *, empty: bool = False) -> tuple[bytes, bytes]:
        """All keys and all values, packed in the same order."""
        read = libbpf().bpf_map_lookup_and_delete_batch if empty else libbpf().bpf_map_lookup_batch
        key_buffer = ctypes.create_string_buffer(_BATCH_ROWS * self.key_size)
        value_buffer = ctypes.create_string_buffer(_BATCH_ROWS * self.value_size)
        position = ctypes.byref(ctypes.c_uint64())
        keys: list[bytes] = []
        values: list[bytes] = []
        while True:
            count = ctypes.c_uint32(_BATCH_ROWS)
            result = read(
                self.fd,
                position if keys else None,
                position,
                key_buffer,
                value_buffer,
                ctypes.byref(count),
                None,
            )
            if result != -errno.ENOENT:
                status(result, f"read the map {self.name}")
            keys.append(ctypes.string_at(key_buffer, count.value * self.key_size))
            values.append(ctypes.string_at(value_buffer, count.value * self.value_size))
            if result:
                return b"".join(keys), b"".join(values)

    def items(self, value: struct.Struct) -> Iterator[tuple[bytes, tuple[Any, ...]]]:
        keys, values = self.dump()
        for (key,), members in zip(
            struct.iter_unpack(f"{self.key_size}s", keys),
            value.iter_unpack(values),
            strict=True,
        ):
            yield key, members


class BpfObject:
    """One compiled file of bpf/. Configure it, load it, then attach its programs by name."""

    def __init__(self, name: str, *, casts: bool = False) -> None:
        """See TYPED in bpf/abi.h for `casts`."""
        self.name = name
        path = OBJECTS / ("casts" if casts else "plain") / f"{name}.bpf.o"
        if not path.exists():
            raise UserError(
                f"this install has no {name} probe for {OBJECTS.name}", "install allocscope's wheel"
            )
        library = libbpf()
        self._handle = pointer(library.bpf_object__open_file(bytes(path), None), f"open the {name} probe")
        self.programs = self._members(library.bpf_object__next_program, library.bpf_program__name)
        self.maps = self._members(library.bpf_object__next_map, library.bpf_map__name)
        self._links: dict[str, list[int]] = {}
        self._opened: dict[str, Map] = {}
        self._rings: list[tuple[int, object]] = []

    def _members(
        self, following: Callable[[int, int | None], int | None], name_of: Callable[[int], bytes]
    ) -> dict[str, int]:
        members, member = {}, None
        while member := following(self._handle, member):
            members[name_of(member).decode()] = member
        return members

    def set_constants(self, section: str, data: bytes) -> None:
        result = libbpf().bpf_map__set_initial_value(self.maps[f".rodata.{section}"], data, len(data))
        status(result, f"configure the {self.name} probe")

    def resize(self, map_name: str, entries: int) -> None:
        status(libbpf().bpf_map__set_max_entries(self.maps[map_name], entries), f"resize {map_name}")

    def reuse(self, shared: Map) -> None:
        status(libbpf().bpf_map__reuse_fd(self.maps[shared.name], shared.fd), f"share the map {shared.name}")

    def skip(self, program: str) -> None:
        libbpf().bpf_program__set_autoload(self.programs.pop(program), False)

    def section(self, program: str) -> str:
        name: bytes = libbpf().bpf_program__section_name(self.programs[program])
        return name.decode()

    def load(self) -> None:
        status(libbpf().bpf_object__load(self._handle), f"load the {self.name} probe")

    def map(self, name: str) -> Map:
        if name not in self._opened:
            self._opened[name] = Map(self.maps[name], name)
        return self._opened[name]

    def counter(self, name: str) -> int:
        """The value of a COUNTER of bpf/abi.h."""
        return int.from_bytes(self.map(name).get(bytes(4)) or b"", sys.byteorder)

    def program_fd(self, program: str) -> int:
        return status(libbpf().bpf_program__fd(self.programs[program]), f"find {program}")

    def keep_link(self, link: int | None, name: str) -> int:
        kept = pointer(link, f"attach {name} of the {self.name} probe")
        self._links.setdefault(name, []).append(kept)
        return kept

    def detach(self, *names: str) -> None:
        """Undo each attachment of these programs, or to these events."""
        for name in names:
            for link in self._links.pop(name, ()):
                libbpf().bpf_link__destroy(link)

    def attach(self, *programs: str) -> None:
        for program in programs:
            self.keep_link(libbpf().bpf_program__attach(self.programs[program]), program)

    def attach_to_event(self, program: str, event: str) -> None:
        """For a raw_tp program. Unlike tp_btf, it reaches a module's tracepoint without CAP_SYS_ADMIN."""
        self.keep_link(
            libbpf().bpf_program__attach_raw_tracepoint(self.programs[program], event.encode()), event
        )

    def attach_to_cgroup(self, program: str, cgroup: Path, name: str) -> None:
        """Runs beside whatever else is there, until `name` is detached or the cgroup is removed."""
        descriptor = os.open(cgroup, os.O_RDONLY)
        try:
            self.keep_link(libbpf().bpf_program__attach_cgroup(self.programs[program], descriptor), name)
        finally:
            os.close(descriptor)

    def attach_to_function(self, program: str, pid: int, function: str) -> None:
        """Puts a breakpoint into that process's memory until the probe is closed."""
        name = ctypes.create_string_buffer(function.encode())
        options = _UPROBE_OPTIONS.pack(_UPROBE_OPTIONS.size, ctypes.addressof(name))
        executable = b"/proc/%d/exe" % pid
        link = libbpf().bpf_program__attach_uprobe_opts(self.programs[program], pid, executable, 0, options)
        self.keep_link(link, program)

    def iterator(self, program: str, *, only_thread: int = 0) -> Callable[[], bytes]:
        """A function that runs the iterator once and returns what it wrote."""
        thread = ctypes.c_uint32(only_thread)
        options = _ITERATOR_OPTIONS.pack(
            _ITERATOR_OPTIONS.size, ctypes.addressof(thread), ctypes.sizeof(thread)
        )
        link = self.keep_link(libbpf().bpf_program__attach_iter(self.programs[program], options), program)
        link_fd = libbpf().bpf_link__fd(link)

        def run() -> bytes:
            with open(
                status(libbpf().bpf_iter_create(link_fd), f"run {program}"), "rb", buffering=0
            ) as output:
                chunks = []
                # None means that the kernel paused after a million objects.
                while (chunk := output.read(1 << 15)) != b"":
                    chunks.append(chunk or b"")
                return b"".join(chunks)

        return run

    def ring(self, name: str) -> Callable[[], list[bytes]]:
        """A function that takes what has arrived in a ring buffer. Poll the map's fd to wait for more."""
        records: list[bytes] = []

        def receive(_context: int, data: int, size: int) -> int:
            records.append(ctypes.string_at(data, size))
            return 0

        callback = RING_CALLBACK(receive)
        ring = pointer(libbpf().ring_buffer__new(self.map(name).fd, callback, None, None), f"map {name}")
        self._rings.append((ring, callback))

        def take() -> list[bytes]:
            libbpf().ring_buffer__consume(ring)
            taken = records.copy()
            records.clear()
            return taken

        return take

    def missed_runs(self) -> int:
        """How often the kernel skipped one of the programs because it was already running on that CPU."""
        total = 0
        for program in self.programs:
            info = ctypes.create_string_buffer(_RECURSION_MISSES.size)
            size = ctypes.c_uint32(len(info))
            libbpf().bpf_obj_get_info_by_fd(self.program_fd(program), info, ctypes.byref(size))
            total += _RECURSION_MISSES.unpack(info)[0]
        return total

    def close(self) -> None:
        self.detach(*reversed(self._links))
        while self._rings:
            libbpf().ring_buffer__free(self._rings.pop()[0])
        libbpf().bpf_object__close(self._handle)
        self._handle = 0
