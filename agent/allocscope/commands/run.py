"""`allocscope run`: the agent."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import time

from allocscope import __version__
from allocscope.collector import Collector
from allocscope.commands import notify
from allocscope.errors import UserError
from allocscope.exporter.history_pages import HistoryPages
from allocscope.exporter.server import Server
from allocscope.kernel import allocator
from allocscope.settings import add_arguments, from_arguments

__all__ = ["add_arguments", "main"]
log = logging.getLogger(__name__)

STALLED_SECONDS = 30


def _stop_fd() -> int:
    """Becomes readable at SIGTERM or SIGINT."""
    stop_fd = os.eventfd(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os.eventfd_write(stop_fd, 1))
    return stop_fd


def main(args: argparse.Namespace) -> int:
    stop_fd = _stop_fd()
    settings = from_arguments(args)
    logging.basicConfig(level=settings.log_level.upper(), format="%(levelname)s %(message)s")
    allocator.keep_small()
    # Starting makes many objects that stay for good, and need never be searched for cycles.
    gc.disable()

    with contextlib.ExitStack() as cleanup:
        # Binding comes first, so that a port in use is reported before anything is attached.
        server = Server(
            settings.listen_address,
            settings.web_config,
            lambda level: collector.page(level),
            lambda: time.monotonic() - collector.last_tick < STALLED_SECONDS,
            lambda: collector.landing,
        )
        try:
            collector = cleanup.enter_context(contextlib.closing(Collector(settings, keeps_history=True)))
        finally:
            cleanup.callback(server.close)
        _report(collector, server.url)
        gc.freeze()
        gc.enable()
        server.start(HistoryPages(collector.history, collector.recent))
        notify.notify("READY=1")
        watched = notify.watchdog_seconds() is not None
        collector.follow(stop_fd, lambda: notify.notify("WATCHDOG=1") if watched else None)
    return 0


def _report(collector: Collector, url: str) -> None:
    working = [f"{probe.name} ({probe.hook})" for probe in collector.probes if not probe.error]
    failed = [probe for probe in collector.probes if probe.error]
    if failed and not working:
        raise UserError(f"no probe can run: {failed[0].error}")
    log.info("allocscope %s serves %s with the probes %s", __version__, url, ", ".join(working) or "none")
    if not collector.agent_pids():
        log.info("no Nomad agent is running; it will be picked up when it starts")
