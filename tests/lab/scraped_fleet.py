"""Made-up hosts as a Prometheus would have scraped them, in a file to backfill."""

import re
from typing import NamedTuple

from allocscope.exporter.render import render_ledger, render_process
from allocscope.model.labels import label_text
from allocscope.model.sample import labels_of, parse

END = 1_700_010_000
INTERVAL = 15


class Target(NamedTuple):
    # What the host has been charged so far is its load in one second.
    host: object
    labels: dict
    level: str = "job"
    # For so many seconds before the end it gave nothing, and its `up` was 0 unless it had left the targets.
    silent_for: int = 0
    has_left: bool = False
    # A regular expression for the names that Prometheus is told to drop.
    drops: str = ""


def write(path, targets, scrapes=11):
    with path.open("w") as file:
        for target in targets:
            last = END - target.silent_for
            moments = range(last - INTERVAL * (scrapes - 1), last + 1, INTERVAL)
            for name, text, value in _series(target):
                head = f"{name}{{{_relabelled(text, target.labels)}}}"
                rises = name.endswith("_total")
                file.writelines(
                    f"{head} {value * (at - END + 10**5) if rises else value} {at}\n" for at in moments
                )
            for at in range(moments[0], (last if target.has_left else END) + 1, INTERVAL):
                file.write(f"up{{{_relabelled('', target.labels)}}} {int(at <= last)} {at}\n")
        file.write("# EOF\n")
    return path


def _series(target):
    host = target.host
    host.scrape()
    page = b"".join([*render_ledger(host.ledger, target.level), render_process(host.started_at)])
    kept = {
        name: series for name, series in parse(page, 0).series.items() if not re.fullmatch(target.drops, name)
    }
    return [(name, *each) for name, series in kept.items() for each in series.items()]


def _relabelled(text, target):
    labels = {
        f"exported_{name}" if name in target else name: value
        for name, value in labels_of(text).items()
        if value
    }
    return label_text([*labels, *target], [*labels.values(), *target.values()]).decode()
