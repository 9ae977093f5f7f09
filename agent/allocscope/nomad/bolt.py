"""Reads a bbolt file that another process is writing, with pread and no lock.

A reader that holds no lock pins no page. Transaction N's pages can be overwritten by transaction N+2 at the
earliest, which begins after N+1 has written its meta page. So what was read is true if `Snapshot.confirm`
passes afterwards, and may be anything until then.
"""

import os
import struct
from collections.abc import Iterator
from functools import lru_cache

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

# A key, its value, and whether that value is a bucket.
Item = tuple[bytes, bytes, int]


class Unreadable(Exception):
    """The text says what is wrong, and holds nothing of the file's content."""


class Moved(Exception):
    """A commit came after the snapshot began: discard what was read since it was last confirmed."""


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
        # Where each page that was read lies, and its content, for as long as the caller leaves them here.
        self.trail: list[tuple[int, bytes]] = []

    def confirm(self) -> None:
        if os.pread(self._fd, _META.size, self._next_at) != self._next_meta:
            raise Moved

    def top(self) -> list[Item]:
        return self.items(_BUCKET.pack(self._root))

    def items(self, bucket: bytes, start: bytes = b"") -> list[Item]:
        """What a bucket holds, given its value. Pages with only keys below `start` are not read."""
        root = root_page(bucket)
        if not root:
            return leaf_items(bucket[_BUCKET.size :])
        page = self._page(root)
        if page[8] != BRANCH:
            return leaf_items(page)
        items = []
        for child in _children(page, start):
            page = self._page(child)
            for leaf in self._leaves(page, start, 1) if page[8] == BRANCH else (page,):
                items += leaf_items(leaf)
        return items

    def leaves(self, bucket: bytes, start: bytes = b"") -> Iterator[bytes]:
        """A bucket's leaf pages in key order, from the one where the key `start` belongs."""
        root = root_page(bucket)
        return self._leaves(self._page(root) if root else bucket[_BUCKET.size :], start, 0)

    def _leaves(self, page: bytes, start: bytes, depth: int) -> Iterator[bytes]:
        if _shape(page)[0] != BRANCH:
            yield page
        elif depth >= MAX_DEPTH:
            raise Unreadable("its tree of pages has a cycle")
        else:
            for child in _children(page, start):
                yield from self._leaves(self._page(child), start, depth + 1)

    def _page(self, page_id: int) -> bytes:
        size = self._page_size
        offset = page_id * size
        if not 2 <= page_id < self._page_count or offset + size > self.size:
            raise Unreadable("it is truncated, or names a page that it does not have")
        page = os.pread(self._fd, size, offset)
        own_id, flags, _, overflow = _HEADER.unpack_from(page) if len(page) == size else (0, 0, 0, 0)
        if overflow:
            size += overflow * size
            if size <= min(MAX_PAGE_BYTES, self._budget):
                page = os.pread(self._fd, size, offset)
        self._budget -= len(page)
        if own_id != page_id or flags not in (BRANCH, LEAF) or len(page) != size or self._budget < 0:
            raise Unreadable("a page is damaged")
        self.trail.append((offset, page))
        return page


def root_page(bucket: bytes) -> int:
    """Any commit that changes a bucket moves its root. 0 if it has none, and lies inside its parent."""
    if len(bucket) < _BUCKET.size:
        raise Unreadable("a bucket is damaged")
    root: int = _BUCKET.unpack_from(bucket)[0]
    return root


def leaf_items(page: bytes) -> list[Item]:
    flags, count = _shape(page)
    if flags != LEAF:
        raise Unreadable("a page is damaged")
    items = []
    element_at = 16
    end = 16 + 16 * count
    for item_flags, position, key_size, value_size in _LEAF_ELEMENT.iter_unpack(page[16:end]):
        # bbolt packs keys and values in order, so none overlap.
        if element_at + position != end:
            raise Unreadable("a page is damaged")
        value_at = end + key_size
        key = page[end:value_at]
        end = value_at + value_size
        items.append((key, page[value_at:end], item_flags & 1))
        element_at += 16
    if end > len(page):
        raise Unreadable("a page is damaged")
    return items


def _children(branch: bytes, start: bytes) -> list[int]:
    """A branch page's children, from the one where the key `start` belongs."""
    children: list[int] = []
    element_at = 16
    for position, key_size, child in _BRANCH_ELEMENT.iter_unpack(branch[16 : 16 + 16 * _shape(branch)[1]]):
        if start and branch[element_at + position : element_at + position + key_size] <= start:
            children.clear()
        children.append(child)
        element_at += 16
    if not children:
        raise Unreadable("a page is damaged")
    return children


def _shape(page: bytes) -> tuple[int, int]:
    if len(page) >= _HEADER.size:
        _, flags, count, _ = _HEADER.unpack_from(page)
        if 16 + 16 * count <= len(page):
            return flags, count
    raise Unreadable("a page is damaged")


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
