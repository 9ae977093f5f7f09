"""The page at /."""

import html
from collections.abc import Iterator, Sequence

from allocscope import __version__
from allocscope.findings.finding import Finding, Party
from allocscope.findings.verdict import Verdict
from allocscope.model.text import printable

_FIRST_PARTIES = 3
_STYLE = """
body { font: 1rem/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1rem; font-weight: normal; margin: 0 }
h2 { font-size: 1.4rem; line-height: 1.3; margin: 1rem 0 .25rem }
h3 { font-size: 1rem; margin: 0 }
section { border-left: .3rem solid gray; margin: 1.5rem 0; padding-left: .8rem }
section p { margin: .25rem 0 }
.critical { border-color: #e02f44 } .warning { border-color: #e8a200 } .info { border-color: #3d8bd9 }
dl { display: grid; grid-template-columns: 5rem 1fr; margin: 0 } dt { font-weight: bold } dd { margin: 0 }
"""


def landing_page(verdict: Verdict | None) -> bytes:
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>allocscope</title>
<style>{_STYLE}</style>
<h1>allocscope {__version__} names the job behind the load on this Nomad client host.</h1>
{"".join(_verdict(verdict))}
<ul>
<li><a href="metrics">/metrics</a>: by allocation, job and node
<li><a href="metrics?level=job">/metrics?level=job</a>: by job and node
<li><a href="metrics?level=node">/metrics?level=node</a>: by node only
<li><a href="-/healthy">/-/healthy</a>: 200 while the agent works
</ul>
""".encode()


def _verdict(verdict: Verdict | None) -> Iterator[str]:
    if not verdict:
        yield "<h2>There is no verdict yet.</h2><p>The first comes 10 s after the start.</p>"
        return
    yield _element("h2", verdict.headline)
    yield "<p>The agent judges once a minute. <code>allocscope diagnose</code> gives every detail.</p>"
    yield from (_element("p", event.text) for event in verdict.events if event.text not in verdict.headline)
    for kind, finding in verdict.findings.items():
        yield from _finding(kind, finding)
    for reason in dict.fromkeys(verdict.unknown.values()):
        kinds = ", ".join(kind for kind, why in verdict.unknown.items() if why == reason)
        yield f"<section>{_element('h3', f'Unknown: {kinds}')}"
        yield f"{_element('p', f'This could not be judged, because {reason}.')}</section>\n"


def _finding(kind: str, finding: Finding) -> Iterator[str]:
    yield f'<section class="{finding.severity}">'
    part = f", as part of {finding.part_of}" if finding.part_of else ""
    yield _element("h3", f"{finding.severity.capitalize()}: {kind}{part}")
    yield _element("p", f"{finding.headline} {finding.summary}")
    groups = {"Culprit": finding.culprits, "Suspect": finding.suspects, "Victim": finding.victims}
    rows = [(title, text) for title, parties in groups.items() for text in _parties(parties)]
    rows += [row for advice in finding.advice for row in zip(("Cause", "Remedy"), advice, strict=True)]
    yield f"<dl>{''.join(_element('dt', title) + _element('dd', text) for title, text in rows)}</dl>"
    yield "</section>\n"


def _parties(parties: Sequence[Party]) -> Iterator[str]:
    for party in parties[:_FIRST_PARTIES]:
        first = party.members[0]
        places = [first.role, f"allocation {first.alloc_id[:8]}" * bool(first.alloc_id)]
        places += [f"PID {first.pid}" * bool(first.pid)]
        places += [f"and {len(party.members) - 1:,} more" * (len(party.members) > 1)]
        yield f"{party.name} ({', '.join(filter(None, places))}): {party.evidence}"


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
