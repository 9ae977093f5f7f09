"""Runs a command as root in a fresh guest, in a copy of this checkout, and returns its status."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.vm import guest, image, unpacked


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vm.run", description=__doc__)
    parser.add_argument("--kernel", choices=[*image.KERNELS, *unpacked.KERNELS], default="6.1")
    parser.add_argument("--bare", action="store_true", help="a guest without Python, libbpf or the checkout")
    parser.add_argument("--exchange", type=Path, help="a directory that the guest reads and writes at /mnt")
    parser.add_argument("--timeout", type=int, default=900, metavar="SECONDS")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return guest.run(
                args.kernel, args.command, args.exchange or Path(scratch), args.timeout, args.bare
            )
        except guest.GuestFailed as failure:
            return str(failure)


if __name__ == "__main__":
    sys.exit(main())
