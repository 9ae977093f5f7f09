"""The page that keeps what has not changed says the same as one that is written from nothing."""

import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope.attribution.ledger import Ledger
from allocscope.exporter.deflated import Deflated, deflate, gzip_file, text_of
from allocscope.exporter.page import Page
from allocscope.exporter.render import render_ledger
from allocscope.model import metrics
from allocscope.model.metrics import LEVELS
from allocscope.model.owner import Job, Owner
from tests.lab.synthetic import BusyHost


def unpacked(file):
    """By another implementation than the agent's, which checks the trailer and reads one member only."""
    reader = zlib.decompressobj(16 + zlib.MAX_WBITS)
    text = reader.decompress(file)
    assert reader.eof
    assert not reader.unused_data
    return text


@settings(derandomize=True)
@given(st.lists(st.tuples(st.binary(max_size=40), st.sampled_from([1, 9, 5000]), st.booleans()), max_size=6))
def test_any_mix_of_parts_makes_one_gzip_member(pieces):
    texts = [text * repeats for text, repeats, _ in pieces]
    parts = [deflate([text]) if piece[2] else text for text, piece in zip(texts, pieces, strict=True)]
    assert list(map(text_of, parts)) == texts
    assert unpacked(gzip_file(parts)) == b"".join(texts)


def task(number):
    return Owner("task", f"a{number}", "web")


CHANGES = [
    lambda ledger, n: ledger.charge(metrics.CPU_SECONDS, task(n), n),
    lambda ledger, n: ledger.cell(ledger.account(task(n)), metrics.CPU_SECONDS),
    lambda ledger, n: ledger.gauge(metrics.CPU_RESERVED, {task(each): n // 2 for each in range(n)}),
    lambda ledger, n: ledger.place({f"a{each}": Job("default", f"j{each}", "g") for each in range(n)}),
    lambda ledger, n: ledger.count(metrics.JOB_REVIVALS, n, "default", "j1"),
    lambda ledger, n: ledger.counter(metrics.STATEDB_WRITTEN).add(n),
    lambda ledger, n: ledger.replace(metrics.SERVERS, {(str(n),): 1} if n else {}),
    lambda ledger, n: ledger.histogram(metrics.FSYNC_DURATION, "other").buckets[n].add(1),
    lambda ledger, n: ledger.histogram(metrics.FSYNC_DURATION, "other").sum.add(n),
    lambda ledger, n: setattr(ledger, "withheld", [metrics.CPU_SECONDS, metrics.SERVERS][:n]),
    lambda ledger, _: ledger.expire(),
]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.randoms(use_true_random=True))
def test_every_change_of_the_ledger_reaches_the_page(chance):
    now = 0
    ledger = Ledger(lambda: now)
    page = Page(ledger)
    for _ in range(40):
        now += chance.choice([1, 400, 4000])
        chance.choice(CHANGES)(ledger, chance.randrange(4))
        level = chance.choice([*LEVELS, "alloc", "alloc"])
        assert b"".join(map(text_of, page.parts(level))) == b"".join(render_ledger(ledger, level))


def test_only_what_has_changed_is_compressed_again():
    host = BusyHost(40)
    host.scrape()
    page = Page(host.ledger)
    before = page.parts("alloc")
    host.use_cpu(host.allocations[0].task, 1)
    after = page.parts("alloc")
    (new,) = (part for part, old in zip(after, before, strict=True) if part is not old)
    assert isinstance(new, Deflated)
    assert text_of(new).startswith(b"# HELP allocscope_node_cpu_seconds_total ")
    assert unpacked(gzip_file(after)) == b"".join(render_ledger(host.ledger, "alloc"))
