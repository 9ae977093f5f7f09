"""How the agent's cost grows with its owners, far beyond what one machine can run under Nomad.

Each pair of owners is a real shell that poses as an executor, and its child. Before each scrape all are
woken, so that every row has changed.
"""

import os
import signal
import time
import uuid

from tests.bench.measure import figure, map_megabytes, print_table, rss_megabytes
from tests.bench.scrape import scrape_milliseconds
from tests.lab.agent import Allocscope
from tests.lab.sandbox import Lab
from tests.lab.support import wait_for

OWNERS = (500, 1500, 5000)


def add_executors(lab, count):
    """Returns their process group."""
    logs = [f"{lab.directory}/alloc/{uuid.uuid4()}/main/executor.out" for _ in range(count)]
    script = lab.make_script("launch", "".join(f"sh executor {log} &\n" for log in logs) + "wait")
    wanted = len(lab.pids()) + 2 * count
    launcher = lab.spawn([script])
    wait_for(lambda: len(lab.pids()) > wanted, "the executors")
    return launcher.pid


def measure(lab, groups, owners):
    started = time.perf_counter()
    with Allocscope(lab) as agent:
        start = time.perf_counter() - started
        scrapes = []
        for _ in range(7):
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for group in groups:
                    os.killpg(group, number)
                time.sleep(0.5)
            scrapes.append(scrape_milliseconds(lab, agent))
        assert len(agent.scrape().select("process_info")) == owners
        megabytes = rss_megabytes(agent.pid) + map_megabytes(agent.pid)
    return [f"{owners:,}", f"{start:.2f} s", figure(scrapes[1:], "ms", 1), f"{megabytes:.1f} MB"]


def main():
    with Lab() as lab:
        lab.take_machine_lock()
        lab.make_directory("alloc")
        (lab.make_directory("client") / "client-id").touch()
        (lab.directory / "executor").write_text("sleep 86400 & wait")
        groups, rows = [], []
        for before, owners in zip((0, *OWNERS), OWNERS, strict=False):
            groups.append(add_executors(lab, (owners - before) // 2))
            rows.append(measure(lab, groups, owners))
        print_table(["Owners", "Start", "CPU per scrape", "RSS and maps"], *rows)


if __name__ == "__main__":
    main()
