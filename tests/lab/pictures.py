"""Draws the manual's pictures into docs/, from a Prometheus that scrapes the demo."""

import time

from tests.lab.browser import launched
from tests.lab.drawing import Screen, assert_drawn_well
from tests.lab.sandbox import CHECKOUT, Lab
from tests.lab.scenario import Scenario
from tests.lab.support import wait_for

# The tables' rates cover five minutes.
SECONDS = 300


def main():
    with Lab() as lab:
        demo = Scenario(lab)
        demo.starve()
        wait_for(
            lambda: demo.prometheus.query(f"allocscope_build_info offset {SECONDS}s"),
            timeout=2 * SECONDS,
            interval=5,
        )
        with launched() as browser:
            screen = Screen(browser, demo.prometheus, time.time(), SECONDS, scrape_interval=1)
            for name, chosen in (
                ("fleet", {}),
                ("node", {}),
                ("job", {"nomad_job": demo.jobs["cpu-starved"]["ID"]}),
            ):
                assert_drawn_well(screen.show(name, **chosen), whole_cells=False)
                screen.photograph(CHECKOUT / f"docs/{name}.png")
                print(f"docs/{name}.png")


if __name__ == "__main__":
    main()
