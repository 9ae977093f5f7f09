"""Remedies that work only on some releases of Nomad."""

from collections.abc import Sequence

from allocscope.findings.finding import Advice
from allocscope.model.window import Window

Version = tuple[int, ...]
# Each entry holds from its Nomad version up to the next entry's: the version, the cause, the remedy.
History = Sequence[tuple[Version, str, str]]


def spelled(version: Version) -> str:
    return f"Nomad {'.'.join(map(str, version))}"


def for_version(window: Window, history: History, otherwise: Advice) -> list[Advice]:
    """The advice for each Nomad version on this host."""
    advice = []
    for version in window.nomad_versions:
        _, cause, remedy = max(entry for entry in history if entry[0] <= version)
        advice.append(Advice(cause.format(nomad=spelled(version)), remedy))
    return advice or [otherwise]


def client_has(window: Window, since: Version) -> bool:
    """False where the version is unknown, so that no remedy relies on a guess."""
    return bool(window.nomad_versions) and window.nomad_versions[0] >= since


def client_lacks(window: Window, since: Version) -> bool:
    return bool(window.nomad_versions) and window.nomad_versions[0] < since


def forget_ended_allocations(window: Window) -> str:
    """A server that does not know a setting refuses to start. Servers are upgraded before their clients."""
    versions = window.server_versions or window.nomad_versions
    has_batch_threshold = versions and all(
        (1, 3, 10) <= version < (1, 4) or version >= (1, 4, 5) for version in versions
    )
    second = "batch_eval_gc_threshold" if has_batch_threshold else "eval_gc_threshold"
    return (
        f"'nomad system gc' drops ended allocations now. To keep fewer, lower job_gc_threshold and {second}"
        " on"
        " the servers."
    )


def without_logmon(window: Window) -> str:
    """A sentence to append, where Nomad can run a task without its logmon."""
    if client_has(window, (1, 5, 5)):
        return " If a task's logs go elsewhere, set disabled = true in its logs block."
    return ""
