"""What the probes need from the host, and the remedy where it is lacking."""

import os
from pathlib import Path

from allocscope.errors import UserError
from allocscope.kernel import features
from allocscope.kernel.libbpf import libbpf

CAPABILITIES = {
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_NET_ADMIN": 12,
    "CAP_SYS_PTRACE": 19,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}
_CAP_SYS_ADMIN = 21
_HOST_PID_NAMESPACE = "pid:[4026531836]"


def require_capabilities(*names: str) -> None:
    status = Path("/proc/self/status").read_bytes()
    held = int(status.partition(b"CapEff:")[2].split()[0], 16)
    if held >> _CAP_SYS_ADMIN & 1:
        held |= 1 << CAPABILITIES["CAP_BPF"] | 1 << CAPABILITIES["CAP_PERFMON"]
    if missing := [name for name in names if not held >> CAPABILITIES[name] & 1]:
        raise UserError(
            f"no privilege: {', '.join(missing)} missing", "run as root, or with the systemd unit"
        )


def require_privilege() -> None:
    """Without the last two, Nomad's processes would silently pass for the host's."""
    require_capabilities("CAP_BPF", "CAP_PERFMON", "CAP_SYS_PTRACE", "CAP_DAC_READ_SEARCH")


def require_btf() -> None:
    if not os.access("/sys/kernel/btf/vmlinux", os.R_OK) or not os.stat("/sys/kernel/btf/vmlinux").st_size:
        raise UserError(
            "this kernel has no BTF in /sys/kernel/btf", "use one built with CONFIG_DEBUG_INFO_BTF=y"
        )


def require_features() -> None:
    features.require(features.requirements())


def require_host_pids() -> None:
    if os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE:
        raise UserError(
            "this PID namespace hides the host's processes", "run on the host, or with --pid=host"
        )


def require_all() -> None:
    require_privilege()
    require_btf()
    libbpf()
    require_features()
    require_host_pids()


def cgroup2_root() -> Path:
    """Where a socket program sees every socket."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split()
        if b" - cgroup2 " in line and fields[3] == b"/":
            return Path(os.fsdecode(fields[4]))
    raise UserError("no cgroup2 file system is mounted", "run: mount -t cgroup2 none /sys/fs/cgroup/unified")
