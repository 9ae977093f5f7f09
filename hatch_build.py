"""Compiles the probes in bpf/ into the package, for every architecture. Also runs as a script."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
OBJECTS = ROOT / "agent/allocscope/kernel/objects"
ARCHITECTURES = ("x86_64", "aarch64")


def has_clang() -> bool:
    """The clang of macOS cannot compile for BPF."""
    return sys.platform == "linux" and bool(shutil.which("clang"))


def compiler() -> list[str]:
    if has_clang():
        return ["clang", "--target=bpfel"]
    return [sys.executable, "-m", "ziglang", "clang", "--target=bpfel"]


def compile_probe(source: Path, architecture: str, casts: bool) -> None:
    target = OBJECTS / architecture / ("casts" if casts else "plain") / f"{source.stem}.o"
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_suffix(".tmp")
    # -mcpu=v3 gives the atomic instructions; -g gives the BTF that CO-RE needs.
    flags = ["-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-fno-stack-protector", "-nostdinc"]
    warnings = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    command = [
        *compiler(),
        *flags,
        *warnings,
        f"-DTARGET_{architecture}",
        f"-DCASTS={casts:d}",
        "-c",
        source.name,
    ]
    subprocess.run([*command, "-o", str(unfinished)], cwd=source.parent, check=True)
    unfinished.replace(target)


def compile_probes(names: list[str]) -> None:
    sources = [ROOT / f"bpf/{name}.bpf.c" for name in names] or sorted(ROOT.glob("bpf/*.bpf.c"))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(compile_probe, *each) for each in product(sources, ARCHITECTURES, (False, True))]
    for job in jobs:
        job.result()


class ProbesHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        # Zig's package carries a clang, so that `pip install` from source needs no system compiler.
        return [] if has_clang() else ["ziglang==0.14.1"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_probes([])
        build_data["artifacts"].append("*.bpf.o")


if __name__ == "__main__":
    try:
        compile_probes(sys.argv[1:])
    except subprocess.CalledProcessError:
        raise SystemExit(1) from None
