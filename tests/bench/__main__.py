"""Runs the named benchmarks, or all of them, one after another. Each prints Markdown."""

import subprocess
import sys
from pathlib import Path

# The other modules here are what they share.
BENCHMARKS = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if 'if __name__ == "__main__":' in path.read_text()
]

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    raise SystemExit(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(BENCHMARKS)}")
failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.bench.{name}"]).returncode:
        failed.append(name)
raise SystemExit(f"failed: {', '.join(failed)}" if failed else 0)
