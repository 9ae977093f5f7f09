"""The closed sets that the `method` and `route` labels come from. No part of a real path is ever a label."""

METHODS = ("other", "GET", "PUT", "POST", "DELETE", "HEAD", "OPTIONS", "PATCH")


def _under(stem: str, names: str, tail: str = "") -> list[str]:
    return [f"/v1/{stem}{name}{tail}" for name in names.split()]


# `:name` stands for the rest of the path, and `*` for a whole family with its bare path.
TEMPLATES = (
    "/ui/*",
    *_under("agent/", "self services checks members metrics monitor *"),
    *_under("agent/service/", "register deregister/:id maintenance/:id :id"),
    *_under("agent/health/service/", "id name", "/:x"),
    *_under("agent/check/", "register"),
    *_under("agent/check/", "deregister update pass warn fail", "/:id"),
    *_under("agent/connect/", "ca/roots ca/leaf/:service authorize"),
    *_under("catalog/", "datacenters nodes services register deregister"),
    *_under("catalog/", "service connect node node-services gateway-services", "/:name"),
    *_under("health/", "service connect ingress checks node state", "/:name"),
    *_under("session/", "create list"),
    *_under("session/", "renew destroy info node", "/:id"),
    *_under("acl/", "login logout token/self *"),
    *_under("status/", "leader peers"),
    *_under("", "kv/:key txn snapshot namespaces discovery-chain/:service"),
    *_under("", "peerings partitions exported-services imported-services"),
    *_under("", "connect config query event coordinate operator internal peering partition namespace", "/*"),
)
# bpf/grammar.h knows that the first three are no proof of Consul.
ROUTES = ("opaque", "other", *TEMPLATES)
