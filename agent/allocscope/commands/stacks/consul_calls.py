"""How `explain` sees calls to Consul: in Nomad at its client's function, and elsewhere as they are sent."""

import os

from allocscope.collector import Collector
from allocscope.commands.stacks.subject import Subject
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.libbpf import BpfError
from allocscope.signals.consul import Consul
from allocscope.signals.consul_grammar import METHOD_SHIFT, ROUTE_MASK, build_grammar
from allocscope.signals.consul_routes import METHODS, ROUTES

_NOMADS_CLIENT = "github.com/hashicorp/consul/api.(*Client).doRequest"


def configure(probe: BpfObject, collector: Collector) -> None:
    probe.set_constants("grammar", build_grammar())
    if isinstance(consul := collector.signals.get(Consul.name), Consul):
        probe.reuse(consul.probe.map("consul_ports"))


def attach(probe: BpfObject, collector: Collector, subject: Subject) -> tuple[bool, list[str]]:
    """Returns whether the calls are seen, and notes on what is not."""
    notes = []
    if subject.pid in collector.agent_pids():
        try:
            probe.attach_to_function("record_nomads_call", subject.pid, _NOMADS_CLIENT)
        except BpfError as error:
            reason = f"Nomad's client cannot be probed ({os.strerror(error.errno)})"
            notes.append(f"The routes of calls to Consul are unknown: {reason}.")
        else:
            return True, notes
    if Consul.name not in collector.signals:
        return False, ["Calls to Consul are unknown: its probe is off or down."]
    probe.attach("record_send")
    return True, notes


def route_name(facts: int) -> str:
    """Empty where it is not known."""
    route = facts & ROUTE_MASK
    return f"{METHODS[facts >> METHOD_SHIFT]} {ROUTES[route]}" if route else ""
