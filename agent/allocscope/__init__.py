"""Names the executor, allocation and job behind the load on a Nomad client host."""

__version__ = "0.2.0"
