"""Reads a bbolt file that another process is writing, with pread and no lock.

A reader that holds no lock pins no page. Transaction N's pages can be overwritten by transaction N+2 at the
earliest, which begins after N+1 has written its meta page. So what was read is true if `Snapshot.confirm`
passes afterwards, and may be anything until then.
"""

import os
import struct
from array import array
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat

from isal.isal_zlib import crc32
from msgspec import Struct

MAGIC = 0xED0CDAED
VERSION = 2
PAGE_SIZES = tuple(1 << bits for bits in range(12, 17))
BRANCH, LEAF = 0x01, 0x02
MAX_DEPTH = 16
MAX_PAGE_BYTES = 32 * 1024 * 1024

_HEADER = struct.Struct("=QHHI")
_META = struct.Struct("=16xIII4xQ16xQQQ")
_BRANCH_ELEMENT = struct.Struct("=IIQ")
_LEAF_ELEMENT = struct.Struct("=IIII")
_BUCKET = struct.Struct("=Q8x")

# Is given a leaf page, and the number of its keys.
TakeLeaf = Callable[[bytes, int], None]


class Unreadable(Exception):
    """The text says what is wrong, and holds nothing of the file's content."""


class Moved(Exception):
    """A commit came after the snapshot began: discard what was read since it was last confirmed."""


class Contents(Struct, gc=False):
    """What a bucket holds, or some of its leaf pages."""

    values: dict[bytes, bytes] = {}
    buckets: dict[bytes, bytes] = {}

    def add_leaf(self, page: bytes, count: int) -> None:
        end = 16 + 16 * count
        for is_bucket, position, key_size, value_size in _LEAF_ELEMENT.iter_unpack(page[16:end]):  # noqa: B007
            value_at = end + key_size
            key = page[end:value_at]
            end = value_at + value_size
            (self.buckets if is_bucket else self.values)[key] = page[value_at:end]
        # bbolt packs keys and values in order, so the last one's position vouches for the sizes before it.
        if end > len(page) or (count and end != 16 * count + position + key_size + value_size):
            raise Unreadable("a page is damaged")


class Snapshot:
    """The file as of its last complete commit."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        first = os.pread(fd, _META.size, 0)
        metas = [_meta(first), None]
        for size in (metas[0][1],) if metas[0] else PAGE_SIZES:
            second = os.pread(fd, _META.size, size)
            metas[1] = _meta(second)
            if metas[1]:
                break
        if not any(metas):
            raise Unreadable("it has no valid bbolt meta page")
        self.txid, self._page_size, self._root, self._page_count = max(filter(None, metas))
        # The next commit writes the other meta page.
        slot = 1 if metas[0] and metas[0][0] == self.txid else 0
        self._next_at = slot * self._page_size
        self._next_meta = (first, second)[slot]
        self.size = os.fstat(fd).st_size
        # In a sound file a page has one parent. This bounds the work on one whose pages share children.
        self._budget = 2 * self.size
        # The pages that were read, by offset, for as long as the caller leaves them here.
        self.trail: dict[int, bytes] = {}
        # The size of the last page at each place in the trail. Buckets are alike, so one read mostly does.
        self._sizes: dict[int, int] = {}

    def confirm(self) -> None:
        if os.pread(self._fd, _META.size, self._next_at) != self._next_meta:
            raise Moved

    def fingerprint(self) -> bytes:
        """A checksum of the trail's pages, then their offsets, then their sizes."""
        pages = self.trail.values()
        return array("Q", [sum(map(crc32, pages)), *self.trail, *map(len, pages)]).tobytes()

    def matches(self, fingerprint: bytes) -> bool:
        numbers = array("Q", fingerprint)
        middle = len(numbers) // 2 + 1
        pages = map(os.pread, repeat(self._fd), numbers[middle:], numbers[1:middle])
        return sum(map(crc32, pages)) == numbers[0]

    def top(self) -> Contents:
        return self.read(_BUCKET.pack(self._root))

    def read(self, bucket: bytes, start: bytes = b"", take: TakeLeaf | None = None) -> Contents:
        """What a bucket holds, given its value. Pages with only keys below `start` are not read.

        With `take`, the leaf pages go there instead, one by one in key order.
        """
        contents = Contents()
        if root := root_page(bucket):
            self._descend(root, start, take or contents.add_leaf, 0)
        else:
            (take or contents.add_leaf)(*_inline_leaf(bucket))
        return contents

    def _descend(self, page_id: int, start: bytes, take: TakeLeaf, depth: int) -> None:
        page_size = self._page_size
        offset = page_id * page_size
        place = len(self.trail)
        guess = self._sizes.get(place, page_size)
        page = os.pread(self._fd, guess, offset) if 2 <= page_id < self._page_count else b""
        if len(page) < page_size:
            raise Unreadable("it is truncated, or names a page that it does not have")
        own_id, flags, count, overflow = _HEADER.unpack_from(page)
        size = page_size + overflow * page_size
        if size != len(page) and size <= min(MAX_PAGE_BYTES, self._budget):
            self._sizes[place] = size
            page = os.pread(self._fd, size, offset)
        self._budget -= len(page)
        if own_id != page_id or size != len(page) or 16 * count >= size or self._budget < 0:
            raise Unreadable("a page is damaged")
        self.trail[offset] = page
        if flags == LEAF:
            take(page, count)
        elif flags != BRANCH or not count:
            raise Unreadable("a page is damaged")
        elif depth >= MAX_DEPTH:
            raise Unreadable("its tree of pages has a cycle")
        else:
            first = _element_of(start, page, count) if start else 16
            for _, _, child in _BRANCH_ELEMENT.iter_unpack(page[first : 16 + 16 * count]):
                self._descend(child, start, take, depth + 1)


def root_page(bucket: bytes) -> int:
    """Any commit that changes a bucket moves its root. 0 if it has none, and lies inside its parent."""
    try:
        root: int = _BUCKET.unpack_from(bucket)[0]
    except struct.error:
        raise Unreadable("a bucket is damaged") from None
    return root


def _inline_leaf(bucket: bytes) -> tuple[bytes, int]:
    page = bucket[_BUCKET.size :]
    if len(page) >= _HEADER.size:
        _, flags, count, _ = _HEADER.unpack_from(page)
        if flags == LEAF and 16 + 16 * count <= len(page):
            return page, count
    raise Unreadable("a bucket is damaged")


def _element_of(key: bytes, branch: bytes, count: int) -> int:
    """Where in a branch page the element lies whose child the key belongs in."""
    for at in range(16 * count, 16, -16):
        position, key_size, _ = _BRANCH_ELEMENT.unpack_from(branch, at)
        if branch[at + position : at + position + key_size] <= key:
            return at
    return 16


@lru_cache(maxsize=8)
def _meta(page: bytes) -> tuple[int, int, int, int] | None:
    """The txid, page size, root page and page count; None if the page is torn or is something else."""
    if len(page) < _META.size:
        return None
    magic, version, page_size, root, page_count, txid, checksum = _META.unpack(page)
    if magic != MAGIC or checksum != _fnv1a(page[16:72]) or page_size not in PAGE_SIZES:
        return None
    if version != VERSION:
        raise Unreadable(f"its bbolt format, {version}, is unknown")
    return txid, page_size, root, page_count


def _fnv1a(data: bytes) -> int:
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return digest
