"""`allocscope check`: what this host allows and lacks, with the remedy for each."""

import argparse
import logging
import os
from collections.abc import Iterator

from allocscope import settings as run_settings
from allocscope.commands import layout
from allocscope.commands.checks import agent, consul, kernel, nomad, owners, service
from allocscope.commands.checks.result import Result

_STYLES = {"ok": layout.GREEN, "warning": layout.YELLOW, "failed": layout.RED, "skipped": layout.DIM}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    run_settings.add_arguments(parser)
    parser.epilog = (
        f"The other flags are those of 'allocscope run'. Settings in {service.ENVIRONMENT_FILE} apply too."
        " Exits with 0 if every kernel probe can run, and with 1 if not."
    )


def main(args: argparse.Namespace) -> int:
    results = list(service.adopt_settings(os.environ))
    settings = run_settings.from_arguments(args)
    if settings.log_level == "debug":
        logging.basicConfig(level=logging.DEBUG, format="%(levelname)s %(message)s")
    else:
        # What the probes would log is among the results.
        logging.disable()

    trial = kernel.try_probes(settings)
    results += trial.results
    results += nomad.check(settings, trial)
    results += owners.check(trial)
    results += consul.check(settings, trial)
    results += [agent.check_address(settings), agent.check_symbols()]

    ready = all(result.status != "failed" for result in trial.results)
    if args.json:
        layout.print_json({"ok": ready, "checks": [result._asdict() for result in results]})
    else:
        layout.print_lines(_lines(results, ready))
    return 0 if ready else 1


def _lines(results: list[Result], ready: bool) -> Iterator[str]:
    width = max(60, min(layout.terminal_width(), 120))
    name_width = max(len(result.name) for result in results) + 2
    for result in results:
        status = f"{result.status:<9}"
        lead = f"{status}{result.name:<{name_width}}"
        first, *rest = layout.wrapped(result.detail, width, lead)
        yield layout.styled(status, _STYLES[result.status]) + first.removeprefix(status)
        yield from rest
        yield from layout.wrapped(result.remedy, width, "-> ".rjust(len(lead) + 3))
    warnings = sum(result.status == "warning" for result in results)
    verdict = "Every kernel probe can run." if ready else "Not every kernel probe can run."
    if warnings:
        verdict += f" {warnings} warning{'s' * (warnings > 1)}."
    yield from ("", layout.styled(verdict, layout.BOLD))
