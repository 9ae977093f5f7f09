"""Run a command inside an empty lab: `python -m tests.lab.enter [--no-lock] -- COMMAND...`."""

import argparse
import os
import subprocess
import sys

from tests.lab.sandbox import Lab

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-lock", action="store_true", help="do not wait for other labs to finish")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    with Lab() as lab:
        if not args.no_lock:
            lab.take_machine_lock()
        command = lab.command(args.command, cwd=os.getcwd())
        sys.exit(subprocess.run(command, env=lab.environment({"TERM": os.getenv("TERM", "dumb")})).returncode)
