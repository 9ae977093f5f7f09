"""One run: survey the environments side by side, write the files, print the summary."""

import argparse
import gc
import importlib
import os

from allocscope.errors import UserError
from allocscope.report import environment, files, options, wording
from allocscope.report.model import Report, Sheet
from allocscope.report.parallel import parallel_map
from allocscope.report.progress import TerminalProgress
from allocscope.report.summary import print_summary, warn
from allocscope.report.survey import NO_JOBS, Survey


def run(args: argparse.Namespace) -> int:
    # Replies become many objects with no cycles, which the collector would go over again and again.
    gc.set_threshold(100_000)
    chosen = options.from_arguments(args)
    names = environment.names(args)
    paths = list(dict.fromkeys(args.output or [files.default_path(chosen.end)]))
    for path in paths:
        files.check(path)

    def survey(name: str) -> Sheet:
        try:
            return Survey(name, environment.resolve(name, args, os.environ), chosen, progress).run()
        except UserError as error:
            return Sheet(name, errors=[str(error)])
        finally:
            progress.finish(name)

    with TerminalProgress() as progress:
        sheets = parallel_map(survey, names, len(names))
    rule = wording.rule(chosen.headroom, chosen.min_history)
    report = Report(chosen.end, chosen.windows, rule, sheets, chosen.prices, chosen.meta)

    problems = [f"{sheet.name}: {error}" for sheet in sheets for error in sheet.errors]
    problems += _unmatched(sheets)
    measured = any(sheet.has_figures for sheet in sheets)
    if not any(sheet.rows or sheet.errors for sheet in sheets):
        raise UserError("; ".join(problems) or NO_JOBS.removesuffix("."))
    written = []
    for path in paths:
        try:
            if not measured and os.path.exists(path):
                raise UserError(f"nothing was measured, so {path} is left as it was")
            file_format = importlib.import_module(f"allocscope.report.formats.{path.suffix.lower()[1:]}")
            files.replace(path, file_format.render(report))
            written.append(path)
        except UserError as error:
            problems.append(str(error))
    if measured:
        print_summary(report, written)
    for problem in problems:
        warn(problem)
    return 2 if not (measured and written) else 1 if problems else 0


def _unmatched(sheets: list[Sheet]) -> list[str]:
    """The values of --job and --namespace that select nothing in any environment, as a typing error does."""
    read = [sheet.unmatched for sheet in sheets if sheet.unmatched is not None]
    return [
        f"{asked} matches no job that is not stopped" + (f"; did you mean {close}?" if close else "")
        for asked, close in (read[0].items() if read else ())
        if all(asked in each for each in read)
    ]
