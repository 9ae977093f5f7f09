"""The page at /."""

import html
from collections.abc import Sequence

from allocscope import __version__
from allocscope.model.text import printable


def landing_page(verdict: Sequence[str]) -> bytes:
    """The lines of the verdict are plain text."""
    paragraphs = "".join(f"<p>{html.escape(printable(line))}</p>\n" for line in verdict)
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>allocscope</title>
<body style="font: 1rem/1.6 system-ui, sans-serif; max-width: 44rem; margin: 2rem auto; padding: 0 1rem">
<h1>allocscope {__version__}</h1>
<p>Names the executor, allocation and job behind the load on this Nomad client host.</p>
{paragraphs and f"<h2>Verdict</h2>{paragraphs}<h2>Pages</h2>"}
<ul>
<li><a href="metrics">/metrics</a>: by allocation, job and node
<li><a href="metrics?level=job">/metrics?level=job</a>: by job and node
<li><a href="metrics?level=node">/metrics?level=node</a>: by node only
<li><a href="-/healthy">/-/healthy</a>: 200 while the agent works
</ul>
""".encode()
