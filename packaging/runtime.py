"""A directory that runs allocscope on any Linux with glibc: Python, the wheel, its libraries and libbpf."""

import asyncio
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import rattler

CHECKOUT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"
# The glibc of RHEL 9, the oldest that we build for.
OLDEST_GLIBC = (2, 34)

_UNUSED_MODULES = (
    "config-* dbm distutils ensurepip idlelib lib2to3 pydoc_data site-packages test tkinter "
    "turtle.py turtledemo venv wsgiref xmlrpc"
)
_UNUSED_EXTENSIONS = (
    "_codecs_* _crypt _ctypes_test _curses_panel _dbm _test* _tkinter _xx* audioop nis ossaudiodev readline "
    "xx*"
)
# The bundled ncurses names its directories in hex, and so cannot read the host's terminal descriptions.
_TERMINALS = re.compile(
    r"(alacritty|ansi|foot|ghostty|gnome|kitty|konsole|linux|putty|rxvt|screen|st|tmux|vt[12][02]0|vte|wezterm"
    r"|xterm)(\.xterm|\.linux)?(-(color|16color|256color|direct))?"
)
# glibc, and the unwinder that it loads itself, are the target host's.
_HOST_LIBRARY = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|resolv|rt|util))\.so\.\d")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(wheel: Path, target: Path, installed_at: Path, scratch: Path) -> None:
    """Fill `target`. It runs from anywhere, but seeks the trust store and terminfo under `installed_at`."""
    conda = scratch / "conda"
    records = asyncio.run(_install_python(conda, installed_at))
    library = target / f"lib/python{PYTHON}"
    _copy_python(conda, target)
    # The wheels must suit the target host, whose glibc may be older than this one's.
    tags = [f"manylinux_2_{minor}" for minor in range(17, OLDEST_GLIBC[1] + 1)] + ["manylinux2014"]
    run(
        *(conda / "bin/python3", "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore"),
        *("--disable-pip-version-check", "--no-compile", "--only-binary=:all:"),
        *(f"--platform={tag}_{platform.machine()}" for tag in tags),
        *("--constraint", CHECKOUT / "requirements-dev.txt", "--target", library / "site-packages", wheel),
    )
    # Both name the machine that built them.
    shutil.rmtree(library / "site-packages/bin")
    for origin in library.glob("site-packages/*.dist-info/direct_url.json"):
        origin.unlink()

    sources = _copy_libraries(target, conda)
    _copy_licences(target / "licenses", [conda / "bin" / f"python{PYTHON}", *sources], conda, records)
    run("strip", "--strip-unneeded", *_binaries(target))
    # The service cannot write here, and must not compile at each start.
    run(
        *(conda / "bin/python3", "-I", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash"),
        *("-s", target, "-p", installed_at, library),
    )


def needed_glibc(runtime: Path) -> tuple[int, ...]:
    headers = run("objdump", "--private-headers", *_binaries(runtime))
    return max((2, int(minor)) for minor in re.findall(r" GLIBC_2\.(\d+)", headers))


async def _install_python(prefix: Path, installed_at: Path) -> list[rattler.PrefixRecord]:
    glibc = rattler.GenericVirtualPackage(
        rattler.PackageName("__glibc"),
        rattler.Version("{}.{}".format(*OLDEST_GLIBC)),
        rattler.BuildString("0"),
    )
    host = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    host = [each for each in host if each.name != glibc.name]
    wanted = await rattler.solve(
        ["conda-forge"], [f"python {PYTHON}.* *_cpython", "pip"], virtual_packages=[*host, glibc]
    )
    await rattler.install(wanted, prefix, show_progress=False, alternative_target_prefix=installed_at)
    return [rattler.PrefixRecord.from_path(path) for path in prefix.glob("conda-meta/*.json")]


def _copy_python(conda: Path, target: Path) -> None:
    library = f"lib/python{PYTHON}"
    extensions = (f"{name}.cpython-*" for name in _UNUSED_EXTENSIONS.split())
    unused = shutil.ignore_patterns("__pycache__", *_UNUSED_MODULES.split(), *extensions)
    shutil.copytree(conda / library, target / library, ignore=unused)
    for entry in conda.glob("share/terminfo/*/*"):
        if _TERMINALS.fullmatch(entry.name):
            _copy(entry, target / entry.relative_to(conda))
    # These two terminals call themselves by other names than ncurses does.
    for entry in [*target.glob("share/terminfo/*/kitty"), *target.glob("share/terminfo/*/ghostty")]:
        _copy(entry, target / f"share/terminfo/{ord('x'):x}/xterm-{entry.name}")
    _copy(conda / "bin/python3", target / "bin/python3")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _binaries(runtime: Path) -> list[Path]:
    return [runtime / "bin/python3", *runtime.rglob("*.so"), *runtime.glob("lib/*.so.*")]


def _copy_libraries(target: Path, conda: Path) -> list[Path]:
    """Copy libbpf and whatever the binaries link to into lib/, which Python's run path names."""
    cache = run("/sbin/ldconfig", "--print-cache")
    sources = []
    wanted = {"libbpf.so.1", *_linked(*_binaries(target))}
    while wanted:
        name = wanted.pop()
        if _HOST_LIBRARY.fullmatch(name) or any(target.rglob(name)):
            continue
        source = conda / "lib" / name
        if not source.exists():
            # conda-forge has no libbpf.
            found = re.search(rf"^\s*{re.escape(name)} \(libc6,(?:x86-64|AArch64).* => (.+)", cache, re.M)
            if found is None:
                raise SystemExit(f"{name} is not installed on this host; install libbpf1")
            source = Path(found[1])
        shutil.copy(source, target / "lib" / name)
        sources.append(source.resolve())
        wanted.update(_linked(source))
    return sources


def _linked(*binaries: Path) -> Iterator[str]:
    yield from re.findall(r"NEEDED +(\S+)", run("objdump", "--private-headers", *binaries))


def _copy_licences(
    target: Path, sources: list[Path], conda: Path, records: list[rattler.PrefixRecord]
) -> None:
    """One directory for each bundled package, named with its version. Wheels carry their own."""
    for record in records:
        if {(conda / file).resolve() for file in record.files}.intersection(sources):
            directory = target / f"{record.name.normalized}-{record.version}"
            directory.mkdir(parents=True)
            (directory / "SPDX").write_text(f"{record.license}\n")
            texts = Path(record.extracted_package_dir or "") / "info/licenses"
            if texts.is_dir():
                shutil.copytree(texts, directory, dirs_exist_ok=True)
    for source in sources:
        if not source.is_relative_to(conda):
            package = run("dpkg-query", "--search", f"*/{source.parent.name}/{source.name}").split(": ")[0]
            name, version = run("dpkg-query", "--show", "--showformat=${Package} ${Version}", package).split()
            directory = target / f"{name}-{version.split(':')[-1]}"
            directory.mkdir(parents=True)
            shutil.copy(f"/usr/share/doc/{name}/copyright", directory)
