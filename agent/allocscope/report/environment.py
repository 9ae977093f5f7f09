"""Where one environment's Nomad and Prometheus are, from the flags, the variables and the defaults."""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from allocscope.errors import UserError
from allocscope.net.credentials import read_secret
from allocscope.nomad.api import Settings
from allocscope.report import options
from allocscope.report.transport import Endpoint

UNNAMED = "default"


@dataclass(frozen=True)
class Environment:
    nomad: Settings
    prometheus: Endpoint
    # Every series that is read must carry these.
    labels: dict[str, str]


def names(args: argparse.Namespace) -> list[str]:
    unique = list(dict.fromkeys(args.environments or [UNNAMED]))
    if len(unique) > options.MAX_ENVIRONMENTS:
        raise UserError(f"{len(unique)} environments are named", f"the limit is {options.MAX_ENVIRONMENTS}")
    return unique


def resolve(name: str, args: argparse.Namespace, environ: Mapping[str, str]) -> Environment:
    def fill(text: str | None) -> str:
        return (text or "").replace(options.PLACEHOLDER, name)

    variables = {key: fill(value).strip() for key, value in environ.items()}
    if args.environments:
        # One address cannot be that of several environments.
        variables["NOMAD_ADDR"] = fill(options.NOMAD_HOST)
        variables["PROMETHEUS_ADDR"] = fill(options.PROMETHEUS_HOST)
        for key, default in options.DEFAULT_FILES.items():
            if os.path.isfile(fill(default)):
                variables[key] = fill(default)
        suffix = "_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
        variables |= {key.removesuffix(suffix): variables[key] for key in environ if key.endswith(suffix)}
    flags = {
        "NOMAD_ADDR": args.nomadHost,
        "NOMAD_CACERT": args.nomadTLSCACertFilename,
        "NOMAD_CLIENT_CERT": args.nomadTLSCertFilename,
        "NOMAD_CLIENT_KEY": args.nomadTLSKeyFilename,
        "PROMETHEUS_ADDR": args.prometheusHost,
    }
    variables |= {key: fill(value) for key, value in flags.items() if value}
    if parts := re.fullmatch(r"([^/]*//[^/]*)(/.*)", args.prometheusHost or ""):
        path = parts[2].replace(options.PLACEHOLDER, quote(name, safe=""))
        variables["PROMETHEUS_ADDR"] = fill(parts[1]) + path

    nomad = Settings.from_environ(variables)
    # The script's defaults name the certificate .key and the key .crt, and its users' files may follow them.
    if b"CERTIFICATE" not in _pem(nomad.client_cert) and b"CERTIFICATE" in _pem(nomad.client_key):
        nomad = replace(nomad, client_cert=nomad.client_key, client_key=nomad.client_cert)
    prometheus = prometheus_endpoint(args, variables, fill)
    return Environment(nomad, prometheus, {key: fill(value) for key, value in args.prometheus_label or ()})


def prometheus_endpoint(
    args: argparse.Namespace, variables: Mapping[str, str], fill: Callable[[str], str] = str
) -> Endpoint:
    """From the --prometheus-* flags, or else the PROMETHEUS_* variables."""

    def setting(flag: str | None, variable: str) -> str:
        return fill(flag) if flag else variables.get(f"PROMETHEUS_{variable}", "").strip()

    token = setting(None, "TOKEN")
    if args.prometheus_token_file:
        token = read_secret(fill(args.prometheus_token_file), "the Prometheus token in")
    return Endpoint(
        address=setting(None, "ADDR") or options.LOCAL_PROMETHEUS,
        token=token,
        http_auth=setting(None, "HTTP_AUTH"),
        headers={key: fill(value) for key, value in args.prometheus_header or ()},
        ca_cert=setting(args.prometheus_ca, "CACERT"),
        client_cert=setting(args.prometheus_cert, "CLIENT_CERT"),
        client_key=setting(args.prometheus_key, "CLIENT_KEY"),
    )


def _pem(path: str) -> bytes:
    """Nothing if the file cannot be read: whoever loads it reports that."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""
