"""The structures of bpf/agentwork.bpf.c."""

from allocscope.kernel.layouts import Layout

SERVED_TASK = Layout("agentwork", "served_task", agent="I", place="160s")
