"""allocscope's own side: the address it serves on, an agent that already runs, and what `explain` needs."""

import contextlib

from allocscope.commands import source
from allocscope.commands.checks.result import Result, from_error
from allocscope.commands.stacks.symbols import Symbols
from allocscope.errors import UserError
from allocscope.exporter.listener import AddressInUse
from allocscope.exporter.server import Server
from allocscope.model.metrics import BUILD_INFO, PREFIX, PROBE_UP
from allocscope.model.sample import Sample, labels_of, parse
from allocscope.settings import Settings

_NAME = "agent"


def check_address(settings: Settings) -> Result:
    address = settings.listen_address
    try:
        server = Server(address, settings.web_config, lambda _: (), bool)
    except AddressInUse as error:
        if settings.web_config:
            return Result(
                _NAME, "skipped", f"{settings.web_config} is valid; {address} is in use, and not asked"
            )
        sample = _scrape(address)
        return _running(sample, settings) if sample else from_error(_NAME, "warning", error)
    except UserError as error:
        return from_error(_NAME, "warning", error)
    server.close()
    return Result(_NAME, "ok", f"not running; it can serve {server.url}")


def _scrape(address: str) -> Sample | None:
    host = "127.0.0.1" if address.startswith(":") else ""
    try:
        agent = source.Agent(f"http://{host}{address}")
        sample = parse(agent.scrape(), 0)
    except UserError:
        return None
    return sample if PREFIX + BUILD_INFO.name in sample.series else None


def _running(sample: Sample, settings: Settings) -> Result:
    version = labels_of(min(sample.series[PREFIX + BUILD_INFO.name]))["version"]
    detail = f"allocscope {version} is running at {settings.listen_address}"
    probes = sample.series.get(PREFIX + PROBE_UP.name, {})
    if down := sorted(labels_of(labels)["probe"] for labels, up in probes.items() if not float(up)):
        remedy = "its log says why: journalctl -u allocscope"
        return Result(_NAME, "warning", f"{detail}, with these probes down: {', '.join(down)}", remedy)
    return Result(_NAME, "ok", f"{detail}, with every probe up")


def check_symbols() -> Result:
    try:
        with contextlib.closing(Symbols()) as symbols:
            symbols.wait_until_ready()
    except UserError as error:
        return from_error("explain", "skipped", error)
    return Result("explain", "ok", "BCC is installed, to name functions")
