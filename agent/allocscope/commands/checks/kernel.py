"""What the kernel allows: each requirement by itself, then the real probes, loaded for a moment."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from allocscope.collector import SIGNALS, Collector
from allocscope.commands.checks.result import Result, from_error, switched_off
from allocscope.errors import UserError
from allocscope.kernel import host
from allocscope.kernel.libbpf import libbpf
from allocscope.model.sample import Sample, parse
from allocscope.model.text import printable
from allocscope.settings import Settings
from allocscope.signals.consul import Consul
from allocscope.signals.consul_watch import Placement


@dataclass
class Trial:
    results: list[Result] = field(default_factory=list)
    # None where nothing could be loaded.
    sample: Sample | None = None
    nomad_pids: list[int] = field(default_factory=list)
    consul: Placement | None = None


def try_probes(settings: Settings) -> Trial:
    system = os.uname()
    trial = Trial(
        [
            _requirement("privileges", host.require_privilege, "may load probes and see every process"),
            _requirement("kernel", _require_kernel, f"Linux {system.release} on {system.machine}, with BTF"),
            _requirement("libbpf", libbpf, "loads"),
            _requirement("PID namespace", host.require_host_pids, "the host's"),
        ]
    )
    possible = all(result.status == "ok" for result in trial.results)
    if "consul" in settings.collectors:
        trial.results.append(_requirement("cgroup v2", host.cgroup2_root, "mounted"))
    if not possible:
        trial.results.append(Result("probes", "skipped", "cannot be tried until the above is mended"))
        return trial
    try:
        with contextlib.closing(Collector(settings)) as collector:
            probes = {probe.name: probe for probe in collector.probes}
            fallbacks = {name: signal.fallback for name, signal in collector.signals.items()}
            trial.sample = parse(b"".join(collector.render()), 0)
            trial.nomad_pids = collector.agent_pids()
            if isinstance(consul := collector.signals.get(Consul.name), Consul):
                trial.consul = consul.watch.placement()
    except UserError as error:
        trial.results.append(from_error("probes", "failed", error))
        return trial
    for signal in SIGNALS:
        name, probe = f"{signal} probe", probes.get(signal)
        if probe is None:
            trial.results.append(switched_off(name, signal))
        elif probe.error:
            trial.results.append(from_error(name, "failed", probe.error))
        else:
            because = f", because {printable(fallbacks[signal])}" if fallbacks[signal] else ""
            trial.results.append(Result(name, "ok", f"attaches with {probe.hook}{because}"))
            for why in dict.fromkeys(probe.unmeasured.values()):
                left_out = " and ".join(each.name for each, cause in probe.unmeasured.items() if cause == why)
                trial.results.append(Result(f"{signal} metrics", "skipped", f"leaves out {left_out}: {why}"))
    return trial


def _require_kernel() -> None:
    host.require_btf()
    try:
        libbpf()
    except UserError:
        return
    host.require_features()


def _requirement(name: str, require: Callable[[], object], detail: str) -> Result:
    try:
        require()
    except UserError as error:
        return from_error(name, "failed", error)
    return Result(name, "ok", detail)
