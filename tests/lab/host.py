"""The usual bench: Consul, Nomad and allocscope in one lab."""

from tests.lab.agent import Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster


class Host:
    """allocscope starts before Nomad, so it counts all that Nomad ever did. Arguments go to Cluster."""

    def __init__(self, lab, *arguments, consul=None, **options):
        self.lab = lab
        self.consul = Consul(lab, **consul or {})
        self.agent = Allocscope(lab)
        self.cluster = Cluster(lab, *arguments, **options)
