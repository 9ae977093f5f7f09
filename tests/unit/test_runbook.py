"""The runbook's limits and causes are the code's. After changing one, run this file with --regenerate."""

import re
from pathlib import Path

from allocscope.findings.kinds import KINDS

RUNBOOK = Path(__file__).parents[2] / "docs/runbook.md"
RULE = re.compile(r"(^## (\S+)\n(?:(?!^## ).)*?<!--rule-->\n).*?(<!--end-->)", re.MULTILINE | re.DOTALL)


def generated(kind):
    lines = [
        "",
        *(f"- `{limit.name}`: {limit.default:.12g} {limit.meaning}" for limit in kind.limits),
        "",
        f"Cause{'s' * (len(kind.causes) > 1)}: {', '.join(f'`{cause}`' for cause in kind.causes)}.",
        "",
    ]
    return "".join(f"{line}\n" for line in lines)


def test_each_kind_has_a_section_with_its_limits_and_causes(request):
    text = RUNBOOK.read_text()
    assert sorted(match[2] for match in RULE.finditer(text)) == sorted(KINDS)
    expected = RULE.sub(lambda match: match[1] + generated(KINDS[match[2]]) + match[3], text)
    if request.config.getoption("--regenerate"):
        RUNBOOK.write_text(expected)
    assert RUNBOOK.read_text() == expected
