"""Names for the addresses in stacks, also of processes that have ended since."""

import contextlib
import json
import select
import subprocess
from pathlib import Path
from typing import NamedTuple

from allocscope.errors import UserError

SYSTEM_PYTHON = "/usr/bin/python3"
ANSWER_SECONDS = 60
# BCC keeps a descriptor and a symbol table for each file of each.
MAX_OPEN_IMAGES = 32
_KERNEL_PID = -1
_NO_BCC = (
    "explain names functions with BCC, which is not installed",
    "install the package python3-bpfcc (Debian, Ubuntu) or python3-bcc (Fedora, RHEL), not 'bcc' from PyPI",
)


class Image(NamedTuple):
    """A program as it is laid out in memory. A fork keeps it, and an exec changes it."""

    inode: int
    start_code: int
    end_code: int
    start_stack: int

    @property
    def program(self) -> tuple[int, int]:
        return self.inode, self.end_code - self.start_code

    def is_run_by(self, pid: int) -> bool:
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return False
        return bool(self.start_code) and tuple(map(int, fields[23:26])) == self[1:]


KERNEL = Image(-1, 0, 0, 0)


class Symbols:
    """BCC reads files that tasks control, so it runs in a process of its own."""

    def __init__(self, python: str = SYSTEM_PYTHON) -> None:
        try:
            self._bcc = subprocess.Popen(
                [python, "-I", Path(__file__).with_name("bcc_server.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env={},
            )
        except FileNotFoundError:
            raise UserError(*_NO_BCC) from None
        # Each image that BCC has a cache for, with the pid that it was made from.
        self._open = {KERNEL: _KERNEL_PID}
        self._twins: dict[tuple[int, int], Image] = {}
        self._names: dict[Image, dict[int, str | None]] = {}

    def wait_until_ready(self) -> None:
        self._answer(*_NO_BCC)

    def close(self) -> None:
        self._bcc.kill()
        with contextlib.suppress(BrokenPipeError):
            self._bcc.communicate()

    def catch(self, image: Image, pid: int) -> bool:
        """Read a process's memory map if it still runs this image. Returns whether the image is known."""
        if image not in self._open and image.is_run_by(pid):
            if len(self._open) >= MAX_OPEN_IMAGES:
                self._make_room()
            self._open[image] = pid
            self._ask(image, [])
            if image.is_run_by(pid):
                self._twins.setdefault(image.program, image)
            else:
                self._close(image)
        return image in self._open

    def name(self, image: Image, addresses: list[int]) -> list[str | None]:
        """A function, else a file in brackets, else None. Ask early: BCC opens files as it needs them."""
        names = self._names.setdefault(image, {})
        new = [address for address in dict.fromkeys(addresses) if address not in names]
        if new and image in self._open:
            for address, (function, file) in zip(new, self._ask(image, new), strict=True):
                names[address] = function or _bracketed(file)
        elif new and (twin := self._twins.get(image.program)):
            # Another run of the same program has the same code, though its libraries lie elsewhere.
            own = [address for address in new if image.start_code <= address < image.end_code]
            moved = [address - image.start_code + twin.start_code for address in own]
            names.update(zip(own, self.name(twin, moved), strict=True))
        return [names.get(address) for address in addresses]

    def _make_room(self) -> None:
        """Close the oldest image, and by preference none that stands in for others."""
        images = [image for image in self._open if image != KERNEL]
        self._close(min(images, key=lambda image: self._twins.get(image.program) == image))

    def _close(self, image: Image) -> None:
        self._ask(image, None)
        del self._open[image]
        if self._twins.get(image.program) == image:
            del self._twins[image.program]

    def _ask(self, image: Image, addresses: list[int] | None) -> list[list[str | None]]:
        with contextlib.suppress(BrokenPipeError):
            request = [repr(image), self._open[image], addresses]
            print(json.dumps(request), file=self._bcc.stdin, flush=True)
        return self._answer(f"BCC failed on the files of PID {self._open[image]}", "try a newer BCC")

    def _answer(self, cause: str, remedy: str) -> list[list[str | None]]:
        output = self._bcc.stdout
        assert output
        if not select.select([output], [], [], ANSWER_SECONDS)[0] or not (line := output.readline()):
            raise UserError(cause, remedy)
        answer: list[list[str | None]] = json.loads(line)
        return answer


def _bracketed(file: str | None) -> str | None:
    name = Path(file or "").name.strip("[]")
    return f"[{name}]" if name else None
