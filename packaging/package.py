"""Lay out allocscope as it is installed, and pack that as a .deb, an .rpm and an archive."""

import argparse
import os
import platform
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import runtime
from runtime import CHECKOUT, run

HERE = CHECKOUT / "packaging"
SETTINGS = "etc/allocscope/allocscope.env"
LAUNCHER = """\
#!/bin/sh
# The environment must not put code into a privileged process. Python's -I would also ignore PYTHONMALLOC.
unset $(export -p | /bin/sed -n 's/^export \\(PYTHON[A-Z0-9_]*\\).*/\\1/p')
# Python's own allocator would keep the memory that a burst of allocations took.
[ "$1" != run ] || export PYTHONMALLOC=malloc
exec {home}/bin/allocscope "$@"
"""
# A script of this name gives the process its name. -sP: no code from the user's or the working directory.
ENTRY_POINT = """\
#!{home}/bin/python3 -sPBXfaulthandler
import sys

from allocscope.cli import main

sys.exit(main())
"""
# The bundled OpenSSL trusts what the host does: Debian keeps a directory, Red Hat a file.
TRUST_STORES = {"certs": "/etc/ssl/certs", "cert.pem": "/etc/pki/tls/cert.pem"}


def lay_out(wheel: Path, root: Path, prefix: Path, scratch: Path) -> Path:
    """Put every installed file under `root`, and return the runtime's directory."""
    home = prefix / "lib/allocscope"
    base = root / prefix.relative_to("/")
    bundle = base / "lib/allocscope"
    runtime.build(wheel, bundle, home, scratch)
    (bundle / "ssl").mkdir()
    for name, store in TRUST_STORES.items():
        (bundle / "ssl" / name).symlink_to(store)

    unit = (CHECKOUT / "systemd/allocscope.service").read_text()
    unit = unit.replace("=allocscope run", f"={prefix}/bin/allocscope run").replace(
        "/usr/share", f"{prefix}/share"
    )
    write(base / "lib/systemd/system/allocscope.service", unit)
    write(base / "bin/allocscope", LAUNCHER.format(home=home), 0o755)
    write(bundle / "bin/allocscope", ENTRY_POINT.format(home=home), 0o755)
    write(root / SETTINGS, (CHECKOUT / "systemd/allocscope.env").read_text())
    for pattern, directory in (
        ("docs/*.md", "doc/allocscope"),
        ("systemd/allocscope.env", "allocscope"),
        ("dashboards/grafana/*.json", "allocscope/grafana"),
        ("dashboards/provisioning/*.yaml", "allocscope/provisioning"),
        ("dashboards/prometheus/*.yaml", "allocscope/prometheus"),
        ("packaging/*.hcl", "allocscope/nomad"),
        ("systemd/*.hcl", "allocscope/nomad"),
    ):
        for source in CHECKOUT.glob(pattern):
            write(base / "share" / directory / source.name, source.read_text())
    # conda's files are group-writable, and a checkout's modes follow its owner's umask.
    run("chmod", "-R", "u=rwX,go=rX", root)
    return bundle


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def filled(template: Path, facts: dict[str, str]) -> str:
    return string.Template(template.read_text()).safe_substitute(facts)


def pack_archive(bundle: Path, facts: dict[str, str], output: Path) -> Path:
    """For Nomad's artifact block, which unpacks no links."""
    path = output / "allocscope-{version}-linux-{debian_machine}.tar.gz".format_map(facts)
    owner = ("--owner=0", "--group=0", "--sort=name")
    run("tar", "-czf", path, *owner, "--exclude=allocscope/ssl", "-C", bundle.parent, bundle.name)
    return path


def pack_rpm(root: Path, facts: dict[str, str], output: Path, scratch: Path) -> Path:
    spec = scratch / "allocscope.spec"
    write(spec, filled(HERE / "allocscope.spec", {**facts, "root": str(root)}))
    name = "allocscope-{version}-{release}.{machine}.rpm".format_map(facts)
    macros = {
        "_topdir": scratch / "rpm",
        "_dbpath": scratch / "rpmdb",
        "_rpmdir": output,
        "_rpmfilename": name,
    }
    run("rpmbuild", "-bb", "--quiet", *(f"--define={key} {value}" for key, value in macros.items()), spec)
    return output / name


def pack_deb(root: Path, facts: dict[str, str], output: Path) -> Path:
    # postinst makes it.
    (root / SETTINGS).unlink()
    kibibytes = run("du", "-sk", "--apparent-size", root).split()[0]
    for source in (HERE / "deb").iterdir():
        text = filled(source, {**facts, "kibibytes": kibibytes})
        write(root / "DEBIAN" / source.name, text, 0o755 if text.startswith("#!") else 0o644)
    path = output / "allocscope_{version}-{release}_{debian_machine}.deb".format_map(facts)
    run("dpkg-deb", "--root-owner-group", "-Zzstd", "-z12", "--build", root, path)
    return path


def pack(wheel: Path, output: Path, release: str, scratch: Path) -> None:
    root = scratch / "root"
    bundle = lay_out(wheel, root, Path("/usr"), scratch)
    glibc = runtime.needed_glibc(bundle)
    facts = {
        "version": wheel.name.split("-")[1],
        "release": release,
        "glibc": "{}.{}".format(*glibc),
        "machine": platform.machine(),
        "debian_machine": run("dpkg", "--print-architecture").strip(),
    }
    output.mkdir(parents=True, exist_ok=True)
    made = (
        pack_archive(bundle, facts, output),
        pack_rpm(root, facts, output, scratch),
        pack_deb(root, facts, output),
    )
    for path in made:
        print(f"{path.name}  {path.stat().st_size / 1e6:.1f} MB, needs glibc {facts['glibc']}")
    if glibc > runtime.OLDEST_GLIBC:
        print("This host's libbpf is too new for Ubuntu 22.04 and RHEL 9; for those, build on Debian 12.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the directory to write to")
    parser.add_argument("--release", default="1", help="the packages' release number")
    parser.add_argument("--tree", type=Path, metavar="PREFIX", help="only lay out the files, for this prefix")
    args = parser.parse_args()
    if args.tree and not args.tree.is_absolute():
        parser.error("PREFIX must be an absolute path")
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="allocscope-") as name:
        scratch = Path(name).resolve()
        run(sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", scratch, CHECKOUT)
        (wheel,) = scratch.glob("*.whl")
        if args.tree:
            lay_out(wheel, args.output.resolve(), args.tree, scratch)
        else:
            pack(wheel, args.output.resolve(), args.release, scratch)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed with status {error.returncode}; see above")
