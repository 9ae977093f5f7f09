"""Two settings from configuration files: Consul's cap on connections, and where Nomad looks for Consul."""

import re
from urllib.parse import urlsplit

from allocscope.nomad.config_files import configuration_texts, flag_values, without_comments
from allocscope.nomad.processes import ProcFs

DEFAULT_CONNECTION_LIMIT = 200
# HCL and JSON differ only in their quotes and in the sign between a key and its value.
_LIMIT = re.compile(r'\bhttp_max_conns_per_client"?\s*+[=:]\s*+"?(-?\d{1,9})\b')
_CONSUL_ADDRESS = re.compile(
    r'\bconsul"?[\s:=\[]*+\{(?:"[^"\n]*+"|[^{}"]|\{[^{}]*+\})*?"?\baddress"?\s*+[=:]\s*+"([^"]*)"'
)
_THIS_HOST = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0|")


def connection_limit(procfs: ProcFs, consul_pid: int) -> int | None:
    """0 if there is no cap, and None if that is not known. The last setting wins, as in Consul."""
    try:
        texts = configuration_texts(procfs, consul_pid, "config-file", "config-dir")
    except OSError:
        return None
    texts += map(without_comments, flag_values(procfs.arguments(consul_pid), ["hcl"]))
    limits = [int(limit) for text in texts for limit in _LIMIT.findall(text)]
    return max(0, limits[-1]) if limits else DEFAULT_CONNECTION_LIMIT


def remote_consul_ports(procfs: ProcFs, nomad_pid: int) -> set[int]:
    """The ports of the addresses other than loopback at which a Nomad agent is told to find Consul."""
    try:
        texts = configuration_texts(procfs, nomad_pid, "config")
    except OSError:
        texts = []
    addresses = [address for text in texts for address in _CONSUL_ADDRESS.findall(text)]
    ports = set()
    for address in [*addresses, *flag_values(procfs.arguments(nomad_pid), ["consul-address"])]:
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.port and not _THIS_HOST.fullmatch(parts.hostname or ""):
                ports.add(parts.port)
        except ValueError:
            continue
    return ports
