"""Whether each of Nomad's processes could be tied to its allocation."""

from collections.abc import Iterator

from allocscope.attribution.unnamed import Reason
from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.result import Result
from allocscope.model.metrics import PREFIX, UNNAMED

_NAME = "Nomad's processes"
_EXPLANATIONS: dict[Reason, tuple[str, str]] = {
    "arguments": (
        "their arguments are in a form that allocscope does not know",
        "upgrade allocscope, or report this with Nomad's version",
    ),
    "user": (
        "their user runs no Nomad agent, or does not own the allocation's directory",
        "start the Nomad client that launched them, and give its user the alloc_dir",
    ),
    "no_log": (
        "they hold no log of a task open",
        "if Nomad has left them behind, end them",
    ),
    "container": (
        "their container's configuration cannot be read, or no driver of Nomad's uses their user's Podman",
        "start Docker and the Nomad client, if either is stopped",
    ),
}


def check(trial: Trial) -> Iterator[Result]:
    if trial.sample is None:
        return
    unnamed = trial.sample.series.get(PREFIX + UNNAMED.name, {})
    for reason, (cause, remedy) in _EXPLANATIONS.items():
        if count := sum(int(value) for labels, value in unnamed.items() if f'reason="{reason}"' in labels):
            yield Result(_NAME, "warning", f"{count} cannot be tied to an allocation: {cause}", remedy)
    if trial.nomad_pids and not unnamed:
        yield Result(_NAME, "ok", "each is tied to its allocation")
