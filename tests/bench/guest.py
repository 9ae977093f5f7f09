"""What both free kinds of hook add to calls that they do not watch, on Linux 6.12 under emulation."""

import subprocess
import sys

HOOKS = [
    *("python", "-m", "tests.bench.hooks", "getppid", "write", "open", "append", "overwrite"),
    *("--rounds=0", "--seconds=120", "--floods=0", "--hooks", "fentry", "events"),
]

if __name__ == "__main__":
    sys.exit(subprocess.run([sys.executable, "-m", "tests.vm.run", "--kernel=6.12", "--", *HOOKS]).returncode)
