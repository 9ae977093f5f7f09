"""The job with 40 busy templates is found just the same when Nomad reaches Consul over TLS."""

from tests.casebook.cases.busy_templates import expect, mend, stage

__all__ = ["expect", "mend", "stage"]
SCENE = "templates-tls"
