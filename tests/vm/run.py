"""Runs a command as root in a fresh guest, in a copy of this checkout, and returns its status."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.vm import guest, image, unpacked


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vm.run", description=__doc__)
    parser.add_argument("--kernel", choices=[*image.KERNELS, *unpacked.KERNELS], default="6.1")
    parser.add_argument("--options", default="", help="for the kernel's command line, such as psi=0")
    parser.add_argument("--bare", action="store_true", help="a guest without Python, libbpf or the checkout")
    parser.add_argument("--exchange", type=Path, help="a directory that the guest reads and writes at /mnt")
    parser.add_argument("--timeout", type=int, default=900, metavar="SECONDS")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    chosen = guest.Guest(args.kernel, args.options, args.bare)
    with tempfile.TemporaryDirectory() as scratch, guest.staged(chosen.machine, chosen.bare) as payload:
        try:
            return guest.run(chosen, payload, args.command, args.exchange or Path(scratch), args.timeout)
        except guest.GuestFailed as failure:
            return str(failure)


if __name__ == "__main__":
    sys.exit(main())
