"""allocscope itself in a lab, and its scrapes as an independent parser reads them."""

import json
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.lab.sandbox import CHECKOUT
from tests.lab.service import Service
from tests.lab.support import eventually

ALLOCSCOPE = Path(sys.executable).parent / "allocscope"
DEFAULT_PORT = 14646
UNIT = (CHECKOUT / "systemd/allocscope.service").read_text()
UNIT_ENVIRONMENT = dict(re.findall(r"^Environment=(\w+)=(.*)", UNIT, re.MULTILINE))


def found_in(lab, *flags):
    """The findings of `allocscope diagnose FLAGS` by kind. There must be some."""
    result = lab.run(["allocscope", "diagnose", "--json", *flags], check=False)
    assert result.returncode == 1, result
    return {finding["kind"]: finding for finding in json.loads(result.stdout)["findings"]}


class Scrape:
    """Metrics are named without `allocscope_`. Keywords select by label."""

    def __init__(self, text):
        self.text = text
        self.samples = defaultdict(list)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                self.samples[sample.name.removeprefix("allocscope_")].append(sample)

    def select(self, name, /, **labels):
        """The matching samples, each with `.labels` and `.value`."""
        return [sample for sample in self.samples.get(name, []) if labels.items() <= sample.labels.items()]

    def sum(self, name, /, **labels):
        """0 where nothing matches, as a series appears only once it is above zero."""
        return sum(sample.value for sample in self.select(name, **labels))

    def value(self, name, /, **labels):
        """The value of the only match."""
        samples = self.select(name, **labels)
        assert len(samples) == 1, f"{name}{labels} matches {samples}"
        return samples[0].value

    def by(self, name, /, *keys, **labels):
        """Sums by one label's value, or by a tuple of several."""
        sums = Counter()
        for sample in self.select(name, **labels):
            values = tuple(sample.labels[key] for key in keys)
            sums[values[0] if len(keys) == 1 else values] += sample.value
        return dict(sums)

    def dropped(self):
        """The losses by table, but for `hook_runs`: an interrupt can always make the kernel skip a probe."""
        counts = self.by("dropped_total", "table")
        return {table: count for table, count in counts.items() if count and table != "hook_runs"}

    def pids(self, **labels):
        return {int(sample.labels["pid"]) for sample in self.select("process_info", **labels)}


class Allocscope(Service):
    """Starts `allocscope run FLAGS` at once, in the unit's environment, and returns when it is healthy.

    To launch it another way, such as by a systemd unit, override `launch`.
    """

    def __init__(self, lab, *flags, env=None, port=DEFAULT_PORT, program=ALLOCSCOPE):
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        listen = [] if port == DEFAULT_PORT else [f"--web.listen-address={self.address}"]
        listen += [f"--history.dir={lab.directory}/history-{port}"] if listen else []
        super().__init__(lab, "allocscope", [program, "run", *listen, *flags], UNIT_ENVIRONMENT | (env or {}))
        lab.take_machine_lock()
        self.start()

    def is_ready(self):
        self.lab.http(f"{self.url}/-/healthy")
        return True

    def scrape(self, level=None):
        return Scrape(self.lab.http(f"{self.url}/metrics" + (f"?level={level}" if level else "")).decode())

    def eventually(self, check, timeout=15):
        """Scrape until the assertions of `check(scrape)` hold, and return that scrape."""

        def attempt():
            check(scrape := self.scrape())
            return scrape

        return eventually(attempt, timeout)

    def expect(self, value, name, /, *keys, timeout=15, **labels):
        """Wait until `Scrape.sum`, or with `keys` `Scrape.by`, equals `value`. Returns that scrape."""

        def check(scrape):
            found = scrape.by(name, *keys, **labels) if keys else scrape.sum(name, **labels)
            assert found == value, f"{name}{labels} is {found}, not {value}; all: {scrape.select(name)[:20]}"

        return self.eventually(check, timeout)
