"""Which of the live tests run in a guest, and on which kernels.

`make test` runs them all on the host. What a guest adds is another kernel, fentry and cgroup v2, and a test
there costs ten times as much. So a test runs on every kernel unless it is slow or is listed here:

- `ON_ONE_KERNEL` if its subject is what Nomad, Consul or our Python does on such a host, and the kernel only
  counts in ways that other tests check on every kernel;
- `NOT_IN_GUEST` if it meets nothing that a guest adds, or cannot run there.
"""

from tests.vm import image

DIRECTORY = "tests/live"
ONE_KERNEL = "6.1"

# Each reason is followed by files, or by the starts of tests' names in them.
NOT_IN_GUEST = {
    "They judge the rates of the demo's loads, which need a CPU at full speed.": [
        "test_dashboards.py",
        "test_demo.py",
        "test_diagnose.py",
    ],
    "It needs BCC; test_explain_probe.py covers the kernel's side.": ["test_explain.py"],
    "They end before a probe is loaded.": [
        "test_check.py::test_a_malformed_flag",
        "test_run.py::test_malformed_setting",
        "test_run.py::test_no_libbpf",
        "test_run.py::test_port_in_use",
    ],
    "Their subject is what Python makes of Nomad's API, its files and its helpers' open files.": [
        "test_agent_work.py::test_default_install_beside_mutual_tls_and_acls",
        "test_agent_work.py::test_time_spent_on_chroots",
        "test_check.py::test_nomad_with_acls",
        "test_installations.py::test_nomad_upgraded_in_place",
        "test_inventory_statedb.py",
        "test_launches.py::test_all_is_named_after",
        "test_loggers.py",
        "test_waiting_task.py",
    ],
    "Their subject is what a command or a page says, or leaves out.": [
        "test_check.py::test_a_running_agent",
        "test_check.py::test_consuls_port",
        "test_failing_signal.py",
        "test_run.py::test_a_collector_can_be_switched_off",
        "test_secrets.py",
    ],
}
ON_ONE_KERNEL = {
    "They vary Nomad's version, layout or life, which Python has to follow.": [
        "test_consul_agent.py",
        "test_consul_tls.py::test_nomads_own_calls",
        "test_core_hertz.py",
        "test_faults.py::test_nomad_killed",
        "test_installations.py",
        "test_launches.py::test_a_change_script",
        "test_procscan.py::test_old_executor",
        "test_procscan.py::test_pgrep",
        "test_versions.py",
    ],
    "Their subject is how Python finds Consul, and what it takes for Consul.": [
        "test_consul_side.py::test_a_consul_without_a_cgroup",
        "test_consul_side.py::test_a_web_app",
        "test_consul_side.py::test_calls_to_a_consul_on_a_unix_socket",
        "test_consul_side.py::test_consul_in_a_container",
        "test_consul_side.py::test_the_first_call_to_the_consul_in_nomads_configuration",
    ],
    "They check Python's sums, its pages and how it starts and ends.": [
        "test_faults.py::test_allocscope_killed",
        "test_run.py::test_no_btf",
        "test_run.py::test_pages",
        "test_usage.py::test_job_totals",
        "test_usage.py::test_levels",
        "test_usage.py::test_megahertz",
    ],
}


def _paths(listed):
    return [f"{DIRECTORY}/{test}" for tests in listed.values() for test in tests]


def selection(kernel, first="", until="~"):
    """pytest's arguments for the files `test_NAME.py` with `first <= NAME < until`."""
    left_out = _paths(NOT_IN_GUEST) + ([] if kernel == ONE_KERNEL else _paths(ON_ONE_KERNEL))
    names = sorted(path.stem.removeprefix("test_") for path in (image.CHECKOUT / DIRECTORY).glob("test_*.py"))
    files = [f"{DIRECTORY}/test_{name}.py" for name in names if first <= name < until]
    kept = [file for file in files if file not in left_out]
    return [*kept, "-m", "not slow", *(f"--deselect={test}" for test in left_out if "::" in test)]
