"""Writes the dashboards and the rule files."""

import argparse
import json
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardLink

from dashboards import alerts, fleet, job, node, recording

DIRECTORY = Path(__file__).parent
RUNBOOK = "docs/runbook.md"


class DashboardEncoder(JSONEncoder):
    def default(self, obj: object) -> object:
        fields = super().default(obj)
        if isinstance(obj, DashboardLink):
            # The SDK always sets this, and it would fold the links away into a menu.
            del fields["placement"]
        return fields


class RuleDumper(yaml.SafeDumper):
    """Keeps the line breaks of long expressions readable."""


RuleDumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


def rule_file(groups: list[dict[str, object]]) -> str:
    text = yaml.dump({"groups": groups}, Dumper=RuleDumper, sort_keys=False, width=10_000)
    return f"# Written by `python -m dashboards`; change the Python sources, not this file.\n{text}"


def files(runbook_url: str = RUNBOOK) -> dict[str, str]:
    """The text of each generated file, by its path below this directory."""
    return {
        **{
            f"grafana/{board.uid}.json": json.dumps(board, cls=DashboardEncoder, indent=2, sort_keys=True)
            + "\n"
            for board in (fleet.build(), node.build(), job.build())
        },
        "prometheus/alerts.yaml": rule_file(alerts.groups(runbook_url)),
        "prometheus/recording.yaml": rule_file(recording.groups()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dashboards", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=DIRECTORY, help="where to write (default: dashboards/)"
    )
    parser.add_argument("--runbook-url", default=RUNBOOK, help="where your copy of %(default)s is served")
    args = parser.parse_args()
    for name, text in files(args.runbook_url).items():
        path = args.output / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            parser.exit(2, f"cannot write {path}: {error.strerror}\n")
        print(path)


if __name__ == "__main__":
    main()
