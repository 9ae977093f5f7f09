# All that `allocscope run` asks of Nomad's API. Job names and reservations need no token.
#
#   nomad acl policy apply allocscope allocscope.policy.hcl
#   nomad acl token create -name allocscope -policy allocscope

# This node: its updates, its CPU clock and the list of its allocations.
node {
  policy = "read"
}

# Allocations, evaluations and job states. Nomad has no narrower capability, and this one also
# shows whole job specifications, so guard the token as you guard those.
namespace "*" {
  capabilities = ["read-job"]
}
