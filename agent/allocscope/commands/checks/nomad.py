"""What can be learnt from Nomad: its agents, their state.db, the API and the core clock."""

import os
import re
from collections.abc import Iterator

from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.result import Result, Status, needs_probes, switched_off
from allocscope.model.metrics import CORE_HERTZ, PREFIX
from allocscope.nomad.access import check_access
from allocscope.nomad.version import nomad_version
from allocscope.settings import Settings

_STATUSES: dict[bool | None, Status] = {True: "ok", False: "warning", None: "skipped"}
_TOKEN_REMEDY = "put such a token in /etc/allocscope/nomad-token, or in NOMAD_TOKEN"


def check(settings: Settings, trial: Trial) -> Iterator[Result]:
    if trial.sample is None:
        yield needs_probes("Nomad")
        return
    if not trial.nomad_pids:
        yield Result(
            "Nomad", "warning", "no agent is running", "start Nomad; allocscope picks it up by itself"
        )
        return
    agents = (f"{nomad_version(f'/proc/{pid}/exe')} as PID {pid}".strip() for pid in sorted(trial.nomad_pids))
    yield Result("Nomad", "ok", ", ".join(agents))
    hertz = trial.sample.series.get(PREFIX + CORE_HERTZ.name, {}).get("")
    for name, ok, detail, remedy in check_access(trial.nomad_pids, os.environ):
        if name == "state.db" and "statedb" not in settings.collectors:
            yield switched_off(name, "statedb")
        elif name == "api" and ok is False:
            # All else is measured without the API.
            status: Status = "warning" if "evals" in settings.collectors else "skipped"
            yield Result("Nomad API", status, f"no evaluation counts: {detail}", remedy or _TOKEN_REMEDY)
        elif name == "api":
            yield Result("Nomad API", _STATUSES[ok], detail)
        elif name == "core clock" and hertz:
            yield Result(name, "ok", f"{float(hertz) / 1e6:g} MHz")
        else:
            yield Result(name, _STATUSES[ok], re.sub(r"/proc/\d+/root/", "/", detail), remedy)
