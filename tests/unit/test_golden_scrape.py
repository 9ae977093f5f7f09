"""Every metric, as it is served. After a deliberate change, run this file with --regenerate."""

from pathlib import Path

from allocscope.attribution.ledger import Ledger
from allocscope.exporter.render import render_ledger
from allocscope.model.metrics import TABLE
from allocscope.model.owner import Job, Owner

GOLDEN = Path(__file__).with_name("golden_scrape.txt")
ALLOC_ID = "0a1b2c3d-0000-4000-8000-000000000001"
AMOUNT = 1_500_000_001


def scrape():
    ledger = Ledger(lambda: 0)
    ledger.place({ALLOC_ID: Job("default", 'shop "eu"', "web")})
    for metric in TABLE:
        labels = [f"some-{label}" for label in metric.labels]
        if metric.owner_labels:
            ledger.charge(metric, Owner("task", ALLOC_ID, "main"), AMOUNT, *labels)
        elif metric.kind == "histogram":
            histogram = ledger.histogram(metric, *labels)
            histogram.buckets[3].add(2)
            histogram.sum.add(AMOUNT)
        else:
            ledger.replace(metric, {tuple(labels): AMOUNT})
    return b"".join(render_ledger(ledger, "alloc")).decode()


def test_the_scrape_is_the_golden_one(request):
    if request.config.getoption("--regenerate"):
        GOLDEN.write_text(scrape())
    assert scrape() == GOLDEN.read_text()
