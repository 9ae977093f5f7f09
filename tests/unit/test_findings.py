"""Each rule, on loads that are charged to the real ledger. tests/casebook has them on real Nomad."""

from graphlib import TopologicalSorter

import pytest

from allocscope.commands.diagnosis import as_json, as_lines
from allocscope.findings.kinds import KINDS
from allocscope.findings.verdict import judge
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.window import Window
from tests.lab.synthetic import AGENT, AGENT_PID, CORE_MHZ, SECOND, BusyHost, Host

SERVICES = "/v1/agent/services"
MIB, GIB = 2**20, 2**30
DISK = ("alloc", "vda")


@pytest.fixture
def host():
    return Host("1.11.3")


def only(window, kind):
    findings = judge(window).findings
    assert list(findings) == [kind]
    assert findings[kind].cause in KINDS[kind].causes
    return findings[kind]


def owners(parties):
    return [member.owner for party in parties for member in party.members]


def names(parties):
    return [party.name for party in parties]


def advice_text(finding):
    return " ".join(text for advice in finding.advice for text in advice)


def steps(host, change, count=7):
    """A window in steps of 10 s, before each of which `change` is called with its number."""
    window = Window(host.sample())
    for step in range(count):
        change(step)
        host.clock += 10
        window.extend(host.sample())
    return window


def still(host):
    return steps(host, lambda step: None)


def restart(host, allocation, times, cause):
    host.charge(metrics.TASK_STARTS, allocation.task, times)
    host.charge(metrics.TASK_LOOP_STARTS, allocation.task, max(0, times - 1))
    host.charge(metrics.TASK_RESTARTS, allocation.task, times, cause)
    host.charge(metrics.STATEDB_REWRITES, allocation.agent, times, "task")
    host.sync(5 * times)


def hold(host, allocation, mebibytes, limit, cache=0):
    host.gauges[metrics.MEMORY_UNRECLAIMABLE][allocation.task] = int(mebibytes * MIB)
    host.gauges[metrics.MEMORY_CACHE][allocation.task] = cache * MIB
    host.gauges[metrics.MEMORY_LIMIT][allocation.task] = limit * MIB


def busy_host(host, busy, steal=0.0):
    for mode, share in (("busy", busy), ("steal", steal), ("idle", 1 - busy - steal)):
        host.ledger.count(metrics.HOST_CPU_SECONDS, round(share * 4 * 65 * SECOND), mode)


def test_a_healthy_host_in_a_deployment_gives_no_finding(host):
    settled = [host.allocate(f"web-{number % 3}") for number in range(50)]
    with host.window() as window:
        for allocation in settled:
            host.use_cpu(allocation.task, 65 * 60 / CORE_MHZ)
            host.use_cpu(allocation.executor, 0.05)
            host.ask_consul(allocation.agent, "/v1/agent/check/update/:id", 13, method="PUT")
        arrivals = [host.allocate("new", mhz=4000) for _ in range(30)]
        for allocation in arrivals:
            host.charge(metrics.TASK_STARTS, allocation.task, 1)
            host.charge(metrics.TEMPLATE_RENDERS, Owner("agent", allocation.id, "main"), 6)
            host.sync(20)
        host.ask_consul(AGENT, "/v1/agent/checks", 65, 30_000 // 10)
        host.ask_consul(Owner("host", process="curl"), SERVICES, 1, 900_000)
        host.ask_consul(settled[0].task, "/v1/agent/health/service/name/:x", 1, code="429")
        host.charge(metrics.PROC_SCANS, Owner("host", process="htop"), 45)
        for metric in (metrics.PROC_SCANS, metrics.PROC_NAMESPACE_SCANS):
            host.charge(metric, settled[1].task, 6500)
        host.ledger.count(metrics.NODE_UPDATE_EVALS, 3, "default", "web-0", "live")
        restart(host, settled[2], 2, "operator")
    verdict = judge(window)
    assert (verdict.findings, verdict.unknown, verdict.notes) == ({}, {}, [])
    assert verdict.healthy == list(KINDS)
    assert [event.text for event in verdict.events] == ["An operator restarted tasks of web-2 2 times."]


def test_one_task_that_polls_a_large_list(host):
    loud, modest = host.allocate("poller"), host.allocate("web")
    with host.window() as window:
        host.ask_consul(loud.task, SERVICES, 13, 100_000)
        host.ask_consul(modest.task, "/v1/kv/:key", 13)
    finding = only(window, "consul-polling")
    [[culprit]] = (party.members for party in finding.culprits)
    assert culprit[:8] == (*loud.task, loud.pids[loud.task], "default", "poller", "group")
    assert culprit.evidence == "0.2 req/s, 19.5 KiB/s"
    assert (finding.cause, finding.headline) == ("list-bytes", "Job poller keeps Consul busy.")


def test_polling_spread_thinly_over_old_executors():
    host = Host("0.5.6")
    executors = {host.allocate("web").executor for _ in range(40)}
    with host.window() as window:
        for executor in executors:
            host.ask_consul(executor, SERVICES, 13)
    finding = only(window, "consul-polling")
    assert set(owners(finding.culprits)) == executors and names(finding.culprits) == ["web"]
    assert "0.6 or later" in advice_text(finding)


@pytest.mark.parametrize("tls", [False, True])
def test_the_job_with_the_busiest_templates_is_the_first_suspect(host, tls):
    small, large, _ = [host.allocate(job) for job in ("a-small", "large", "no-consul")]
    host.gauges[metrics.TEMPLATE_CONSUL_CALLS] = {small.task: 1, large.task: 40}
    with host.window() as window:
        if tls:
            host.charge(metrics.CONSUL_TLS_EXCHANGES, AGENT, 65 * 40)
        else:
            host.ask_consul(AGENT, "/v1/kv/:key", 65 * 40)
    finding = only(window, "consul-polling")
    assert owners(finding.culprits) == [AGENT] and names(finding.suspects) == ["large", "a-small"]
    assert "probably for job large" in finding.headline


@pytest.mark.parametrize(("reason", "block"), [("deployment", "update block"), ("migrate", "migrate block")])
def test_health_polling_warns_only_while_it_is_stuck(host, reason, block):
    waiting = {(host.allocate("sick").id, reason): 1 for _ in range(7)}
    for severity in ("info", "warning"):
        with host.window() as window:
            host.ledger.replace(metrics.ALLOC_CONSUL_WATCH_INFO, waiting)
            host.ask_consul(AGENT, SERVICES, 65 * 28)
        finding = only(window, "consul-polling")
        assert (finding.severity, len(owners(finding.suspects))) == (severity, 7)
        assert f"in their {block}" in advice_text(finding)


def test_connections_near_the_cap_of_a_remote_consul(host):
    leaky = host.allocate("leaky").task
    with host.window() as window:
        host.gauges[metrics.CONSUL_CONNECTIONS] = {leaky: 150, AGENT: 10}
    finding = only(window, "consul-connection-cap")
    assert (finding.severity, owners(finding.culprits)) == ("warning", [leaky, AGENT])
    assert not judge(window, {("consul-connection-cap", "cap"): 1000}).findings


@pytest.mark.parametrize(("cap", "crowded"), [(200, True), (1000, False), (0, False)])
def test_the_cap_is_consuls_own_and_counts_by_address(host, cap, crowded):
    host.ledger.replace(metrics.CONSUL_CONNECTION_LIMIT, {(): cap})
    host.ledger.replace(
        metrics.CONSUL_ADDRESS_CONNECTIONS, {("127.0.0.1",): 170, ("10.0.0.2",): 700 * (cap > 200)}
    )
    assert bool(judge(still(host)).findings) == crowded


def test_who_abandons_queries_is_the_culprit_and_who_is_refused_the_victim(host):
    leaky, polite = host.allocate("leaky").task, host.allocate("polite").task
    host.ledger.replace(metrics.CONSUL_ADDRESS_CONNECTIONS, {("127.0.0.1",): 200})
    host.charge(metrics.CONSUL_HELD, leaky, 197, "abandoned", "busiest")
    with host.window() as window:
        host.charge(metrics.CONSUL_REFUSED, polite, 28)
        host.charge(metrics.CONSUL_REFUSED, leaky, 300)
    finding = only(window, "consul-connection-cap")
    assert (finding.severity, owners(finding.culprits), owners(finding.victims)) == (
        "critical",
        [leaky],
        [polite],
    )


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.9.2", "even if it has a cgroup"),
        ("1.3.14", "no_cgroups"),
        ("1.8.4+ent", "before an upgrade"),
        ("1.10.1", "collection_interval"),
        ("1.11.3", "publish_allocation_metrics"),
        ("", "An executor without a cgroup"),
    ],
)
def test_scanning_executors_get_the_cause_for_their_version(version, expected):
    host = Host(version)
    allocations = [host.allocate("web") for _ in range(3)]
    with host.window() as window:
        for allocation in allocations:
            host.charge(metrics.PROC_SCANS, allocation.executor, 13)
        host.charge(metrics.PROC_SCANS, Owner("host", process="top"), 20)
    finding = only(window, "proc-scans")
    assert {each.pid for each in finding.culprits[0].members} == {
        each.pids[each.executor] for each in allocations
    }
    assert expected in advice_text(finding)


def test_a_task_that_scans_is_not_blamed_on_nomad(host):
    task = host.allocate("watchdog").task
    with host.window() as window:
        host.charge(metrics.PROC_SCANS, task, 6500)
    finding = only(window, "proc-scans")
    assert (finding.severity, owners(finding.culprits)) == ("critical", [task])
    assert "executor" not in advice_text(finding)


def test_a_crash_loop_and_its_syncs_are_one_story(host):
    crashing, steady = host.allocate("crashing"), host.allocate("steady")
    with host.window() as window:
        restart(host, crashing, 50, "exit")
        restart(host, steady, 1, "template")
    verdict = judge(window)
    assert [(kind, each.part_of) for kind, each in verdict.findings.items()] == [
        ("restart-loop", None),
        ("statedb-syncs", "restart-loop"),
    ]
    assert [(each.alloc_id, each.pid) for each in verdict.findings["statedb-syncs"].culprits[0].members] == [
        (crashing.id, AGENT_PID)
    ]
    assert verdict.headline == "Job crashing keeps restarting."


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [("check", "check_restart"), ("template", "change_mode"), ("failed_start", "Correct")],
)
def test_a_loop_gets_the_remedy_for_nomads_reason(host, cause, remedy):
    allocation = host.allocate("web")
    with host.window() as window:
        restart(host, allocation, 3, cause)
    assert (
        remedy in only(window, "restart-loop").advice[0].remedy + only(window, "restart-loop").advice[0].cause
    )


@pytest.mark.parametrize(
    ("version", "setting"),
    [
        ("0.12.1", "and eval_gc"),
        ("1.4.4", "and eval_gc"),
        ("1.3.10", "batch_eval_gc"),
        ("1.11.3", "batch_eval_gc"),
    ],
)
def test_collected_allocations_are_named_with_a_remedy_that_their_servers_know(version, setting):
    host = Host(version)
    host.ledger.replace(metrics.ENDED_ALLOCATIONS, {("default", "export", "collected"): 200})
    other = host.allocate("other")
    with host.window() as window:
        host.sync(250)
        host.charge(metrics.STATEDB_REWRITES, other.agent, 3, "task")
    finding = only(window, "statedb-syncs")
    assert names(finding.culprits) == ["export"] and setting in advice_text(finding)
    assert ("a commit of its own" in advice_text(finding)) == (version == "0.12.1")


@pytest.mark.parametrize(("kept", "expected"), [(50, {}), (300, {"statedb-syncs": "info"})])
def test_a_batched_snapshot_is_worth_a_mention_with_many_ended_allocations(host, kept, expected):
    ended = [host.allocate("batch", running=False).agent for _ in range(kept)]
    host.ledger.replace(metrics.ALLOCATIONS, {("terminal",): kept})
    with host.window() as window:
        host.sync(1)
        for owner in ended:
            host.charge(metrics.STATEDB_REWRITES, owner, 1, "alloc")
    assert {kind: finding.severity for kind, finding in judge(window).findings.items()} == expected


def test_a_short_window_full_of_a_deployments_syncs_is_routine(host):
    with host.window(10) as window:
        for _ in range(22):
            host.charge(metrics.TASK_STARTS, host.allocate("new").task, 1)
            host.sync(20, seconds_each=0.005)
    assert not judge(window).findings


def test_few_syncs_on_a_slow_disk(host):
    with host.window() as window:
        host.sync(10, seconds_each=1)
    assert "client.state_dir" in advice_text(only(window, "statedb-syncs"))


def test_use_against_reservation_informs_and_harms_nobody(host):
    greedy, idle, fitting = (
        host.allocate(job, mhz=mhz) for job, mhz in (("greedy", 100), ("idle", 2000), ("fit", 2000))
    )
    for _ in range(20):
        host.allocate("default-sized")
    with host.window() as window:
        host.use_cpu(greedy.task, 65)
        host.use_cpu(fitting.task, 40)
        host.use_cpu(idle.executor, 10)
    verdict = judge(window)
    assert {
        kind: [(each.name, each.evidence) for each in found.culprits]
        for kind, found in verdict.findings.items()
    } == {
        "cpu-over-reservation": [("greedy", "2,500 of 100 MHz")],
        "cpu-under-reservation": [("idle", "0 of 2,000 MHz")],
    }
    assert not verdict.harmful


def test_a_task_that_is_not_measured_is_unknown_and_not_idle(host):
    task = host.allocate("podman", mhz=2000).task
    host.gauges[metrics.TASK_MEASURED][task], host.gauges[metrics.TASK_UNMEASURED][task] = 0, 1
    verdict = judge(still(host))
    assert not verdict.findings
    assert "podman are not measured" in verdict.unknown["cpu-under-reservation"]
    assert verdict.headline.startswith("No harm was found, but")


@pytest.mark.parametrize(("bully", "cause"), [(None, "tasks"), (Owner("host", process="backup"), "host")])
def test_a_starved_task_is_the_victim_of_who_takes_the_cpu(host, bully, cause):
    small, bully = host.allocate("small").task, bully or host.allocate("bully").task
    with host.window() as window:
        busy_host(host, 1)
        for owner, used, waited in ((small, 0.17, 0.83), (bully, 3.8, 4)):
            host.use_cpu(owner, 65 * used)
            host.charge(metrics.CPU_WAIT_SECONDS, owner, 65 * waited * SECOND)
    verdict = judge(window)
    finding = verdict.findings["cpu-starved"]
    assert (finding.cause, owners(finding.culprits), owners(finding.victims)) == (cause, [bully], [small])
    assert "host-saturated" not in verdict.findings and "83%" in finding.summary


def test_many_small_takers_starve_a_task_too(host):
    small, crowd = host.allocate("small").task, [host.allocate(f"job-{number}").task for number in range(25)]
    with host.window() as window:
        busy_host(host, 1)
        host.use_cpu(small, 2)
        host.charge(metrics.CPU_WAIT_SECONDS, small, 40 * SECOND)
        for task in crowd:
            host.use_cpu(task, 10)
    finding = judge(window).findings["cpu-starved"]
    assert (set(owners(finding.culprits)), owners(finding.victims)) == (set(crowd), [small])


def test_a_throttled_task_is_not_called_starved(host):
    task = host.allocate("capped", mhz=250).task
    with host.window() as window:
        host.use_cpu(task, 6.5)
        for metric in (metrics.CPU_WAIT_SECONDS, metrics.CPU_THROTTLED_SECONDS):
            host.charge(metric, task, 58 * SECOND)
        for metric in (metrics.CPU_PERIODS, metrics.CPU_THROTTLED_PERIODS):
            host.charge(metric, task, 650)
    assert "cpu_hard_limit" in advice_text(only(window, "cpu-throttled"))


def test_a_full_host_is_never_simply_healthy(host):
    task = host.allocate("solver", mhz=10_000).task
    with host.window() as window:
        busy_host(host, 0.99)
        host.use_cpu(task, 65 * 3.9)
    assert only(window, "host-saturated").severity == "info"
    assert judge(window).headline == "The host's CPUs are full, and job solver uses the most."


def test_stolen_time(host):
    with host.window() as window:
        busy_host(host, 0.3, steal=0.4)
    assert only(window, "cpu-starved").cause == "steal"


def test_memory_counts_against_the_limit_in_force(host):
    heap, files, roomy, cached = (host.allocate(job) for job in ("heap", "files", "roomy", "cached"))
    hold(host, heap, 121, 128)
    hold(host, files, 58, 64)
    hold(host, roomy, 303, 512)
    hold(host, cached, 10, 128, cache=117)
    host.gauges[metrics.TASK_MEMORY_SHARED][files.task] = 55 * MIB
    finding = only(still(host), "memory-near-limit")
    assert names(finding.culprits) == ["heap", "files"] and "tmpfs" in advice_text(finding)
    assert "memory_max" not in advice_text(finding) and finding.seconds_left is None


@pytest.mark.parametrize(
    ("course", "seconds_left"),
    [([510, 520, 530, 540, 550, 560, 570], 430), ([500, 500, 700, 700, 700, 700, 700], None)],
    ids=["a leak", "one jump"],
)
def test_growing_memory_comes_with_the_time_left(host, course, seconds_left):
    allocation = host.allocate("leaky")
    hold(host, allocation, 500, 1000)
    found = judge(steps(host, lambda step: hold(host, allocation, course[step], 1000))).findings
    assert [round(each.seconds_left) for each in found.values()] == [seconds_left] * bool(seconds_left)


@pytest.mark.parametrize(("limit", "kinds"), [(32, ["memory-thrashing"]), (512, ["cpu-over-reservation"])])
def test_faults_at_the_limit_are_thrashing_and_never_a_want_of_cpu(host, limit, kinds):
    allocation = host.allocate("index")
    hold(host, allocation, 5, limit, cache=26)
    with host.window() as window:
        host.charge(metrics.MAJOR_FAULTS, allocation.task, 221_000)
        host.use_cpu(allocation.task, 30)
    assert list(judge(window).findings) == kinds


def stall(host, allocation, resource, share):
    """As cgroup v2 gives it: a task with one thread has as much `full` as `some`, and always some of each."""
    for each, seconds in {"cpu": 0.3, "io": 0.1, "memory": 0.01, resource: 65 * share}.items():
        for extent in ("some", "full"):
            host.charge(metrics.PRESSURE, allocation.task, seconds * SECOND, each, extent)


@pytest.mark.parametrize(
    ("share", "cache", "found"), [(0.4, 60, True), (0.05, 60, False), (0.4, 10, False)], ids=str
)
def test_a_stall_on_memory_at_the_limit_is_thrashing_without_any_fault(host, share, cache, found):
    allocations = [host.allocate("reader") for _ in range(3)]
    with host.window() as window:
        for allocation in allocations:
            hold(host, allocation, 66, 128, cache)
            stall(host, allocation, "memory", share)
    findings = judge(window).findings
    assert list(findings) == ["memory-thrashing"] * found
    for finding in findings.values():
        assert finding.summary == "3 tasks are stalled on memory 40% of the time."
        assert finding.culprits[0].evidence == "378 MiB of 384 MiB, stalled 40%"
        assert "Possibly" in finding.advice[0].cause


def test_a_task_that_stalls_and_faults_is_not_starved_or_greedy(host):
    allocation = host.allocate("index")
    hold(host, allocation, 5, 32, cache=26)
    with host.window() as window:
        stall(host, allocation, "memory", 0.8)
        host.charge(metrics.MAJOR_FAULTS, allocation.task, 65 * 100)
        host.use_cpu(allocation.task, 12)
        host.charge(metrics.CPU_WAIT_SECONDS, allocation.task, 30 * SECOND)
    finding = only(window, "memory-thrashing")
    assert (round(finding.excess), finding.culprits[0].evidence[-25:]) == (8, "100 faults/s, stalled 80%")


def test_tasks_that_stall_on_a_full_host_are_its_victims(host):
    squeezed, hoarder = host.allocate("web"), Owner("host", process="java")
    hold(host, squeezed, 20, 512)
    host.gauges[metrics.MEMORY_ANON][hoarder] = 60 * GIB
    host.ledger.replace(metrics.HOST_MEMORY_AVAILABLE, {(): GIB})
    with host.window() as window:
        stall(host, squeezed, "memory", 0.3)
    finding = only(window, "memory-thrashing")
    assert (finding.cause, owners(finding.culprits), names(finding.victims)) == ("host", [hoarder], ["web"])


@pytest.mark.parametrize("busy", [0.95, 0.3])
def test_tasks_that_stall_on_io_are_victims_only_of_a_busy_disk(host, busy):
    hog, readers, calm = host.allocate("hog"), [host.allocate("web") for _ in range(4)], host.allocate("calm")
    with host.window() as window:
        host.ledger.count(metrics.DISK_BUSY, round(65 * busy * SECOND), *DISK)
        host.charge(metrics.DISK_WRITTEN, hog.task, 65 * 200 * MIB)
        stall(host, calm, "io", 0.01)
        for allocation in (hog, *readers):
            stall(host, allocation, "io", 0.6)
    victims = [each[:3:2] for found in judge(window).findings.values() for each in found.victims]
    assert victims == [("web", "waits for a disk 60% of the time")] * (busy > 0.7)


def test_a_task_that_waits_for_its_syncs_does_not_make_an_idle_disk_busy(host):
    task = host.allocate("journal").task
    with host.window() as window:
        host.ledger.count(metrics.DISK_BUSY, 6 * SECOND, *DISK)
        host.charge(metrics.FSYNCS, task, 65_000, "other")
        host.charge(metrics.FSYNC_SECONDS, task, 45 * SECOND, "other")
    assert only(window, "disk-io").headline == "Job journal spends much of its time waiting for syncs."


@pytest.mark.parametrize(("blocked", "found"), [(range(3, 7), True), (range(4), False), ((), False)], ids=str)
def test_a_full_log_is_a_finding_while_it_stays_unread(host, blocked, found):
    allocation = host.allocate("stuck")
    window = steps(
        host,
        lambda step: host.charge(
            metrics.LOG_BLOCKED_SECONDS, allocation.task, 10 * SECOND * (step in blocked)
        ),
    )
    pids = [each.culprits[0].members[0].pid for each in judge(window).findings.values()]
    assert pids == [allocation.pids[allocation.logmon]] * found


def test_flapping_is_unknown_where_tls_hides_it_and_consul_keeps_no_files(host):
    host.ledger.replace(metrics.UNMEASURED_INFO, {(metrics.CONSUL_TLS_REGISTRATIONS.name, "no files"): 1})
    assert judge(still(host)).unknown == {"service-flapping": "no files"}


def test_harm_is_never_told_as_part_of_a_mere_mention(host):
    allocation = host.allocate("new")
    with host.window() as window:
        host.ledger.replace(metrics.ALLOC_CONSUL_WATCH_INFO, {(allocation.id, "deployment"): 1})
        host.ask_consul(AGENT, SERVICES, 65 * 28)
        host.charge(metrics.TEMPLATE_RENDERS, Owner("agent", allocation.id, "main"), 900)
    verdict = judge(window)
    assert [(kind, each.severity, each.part_of) for kind, each in verdict.findings.items()] == [
        ("template-renders", "warning", None),
        ("consul-polling", "info", None),
    ]


def test_a_busy_disk_has_culprits_and_victims(host):
    hog, database = host.allocate("hog").task, host.allocate("database").task
    with host.window() as window:
        host.ledger.count(metrics.DISK_BUSY, 62 * SECOND, *DISK)
        host.charge(metrics.DISK_WRITTEN, hog, 65 * 200 * MIB)
        host.charge(metrics.FSYNCS, database, 130, "other")
        host.charge(metrics.FSYNC_SECONDS, database, 20 * SECOND, "other")
    finding = only(window, "disk-io")
    assert (finding.cause, owners(finding.culprits), owners(finding.victims)) == ("writes", [hog], [database])


@pytest.mark.parametrize(("allowed", "found"), [(10 * MIB, True), (500 * GIB, False)])
def test_a_filling_disk_names_who_appends_and_the_time_left(host, allowed, found):
    filler, logger = host.allocate("filler"), host.allocate("logger")
    host.ledger.replace(metrics.DISK_RESERVED, {(filler.id,): allowed})

    def write(step):
        host.ledger.replace(metrics.DISK_AVAILABLE, {DISK: 100 * GIB - (step + 1) * 100 * MIB})
        host.charge(metrics.DISK_APPENDED, filler.task, 100 * MIB)
        host.charge(metrics.DISK_APPENDED, logger.logmon, 900 * MIB)

    findings = judge(steps(host, write)).findings.values()
    assert [(names(each.culprits), round(each.seconds_left)) for each in findings] == [
        (["filler"], 10_170)
    ] * found


def test_a_full_disk(host):
    host.ledger.replace(metrics.DISK_AVAILABLE, {DISK: 0})
    assert only(still(host), "disk-filling").severity == "critical"


@pytest.mark.parametrize(("version", "can_disable"), [("1.3.14", False), ("1.11.3", True)])
def test_a_log_flood_is_the_tasks(version, can_disable):
    host = Host(version)
    allocation = host.allocate("chatty")
    with host.window() as window:
        host.charge(metrics.DISK_WRITTEN, allocation.logmon, 65 * 12e6)
    finding = only(window, "log-flood")
    assert owners(finding.culprits) == [allocation.task]
    assert ("disabled = true" in advice_text(finding)) == can_disable


@pytest.mark.parametrize(("runs", "kinds"), [(6, ["script-checks"]), (1, [])])
def test_script_checks_are_not_blamed_on_the_task(host, runs, kinds):
    task = host.allocate("checked").task
    with host.window() as window:
        host.use_cpu(task, 13)
        host.charge(metrics.TASK_EXEC_CPU_SECONDS, task, 13 * SECOND)
        host.charge(metrics.TASK_EXECS, task, runs)
    assert list(judge(window).findings) == kinds


@pytest.mark.parametrize(
    ("version", "answers", "cause"),
    [("1.7.7", 1, "loop"), ("1.7.7", 300, "changes"), ("1.9.7", 0, "unknown")],
)
def test_renders_are_blamed_on_nomad_only_where_it_has_that_bug(version, answers, cause):
    host = Host(version)
    allocation = host.allocate("config")
    with host.window() as window:
        host.charge(metrics.TEMPLATE_RENDERS, Owner("agent", allocation.id, "main"), 900)
        host.ask_consul(AGENT, "/v1/kv/:key", answers)
    finding = only(window, "template-renders")
    assert (finding.cause, "1.9.7" in advice_text(finding)) == (cause, version == "1.7.7")


def test_leaking_files_come_with_the_time_left(host):
    task = host.allocate("leaky").task
    host.gauges[metrics.OPEN_FILES_LIMIT][task], host.gauges[metrics.OPEN_FILES][task] = 1024, 124
    window = steps(host, lambda step: host.gauges[metrics.OPEN_FILES].update({task: 174 + 50 * step}))
    finding = only(window, "process-leak")
    assert (finding.severity, finding.cause, round(finding.seconds_left)) == ("warning", "files", 110)


def test_zombies(host):
    task = host.allocate("careless").task
    host.gauges[metrics.ZOMBIES][task] = 300
    assert owners(only(still(host), "process-leak").culprits) == [task]


def test_a_first_evaluation_for_an_ended_allocation(host):
    ended = host.allocate("backup", running=False)
    host.ledger.replace(metrics.SERVERS, {("1.6.3",): 3})
    with host.window() as window:
        host.ledger.count(metrics.NODE_UPDATE_EVALS, 1, "default", "backup", "terminal")
    finding = only(window, "terminal-evals")
    assert (finding.severity, owners(finding.culprits)) == ("info", [Owner("task", ended.id)])
    assert "Servers on Nomad 1.6.3" in advice_text(finding)


def test_a_restart_of_the_agent_comes_first_and_excuses_what_it_causes(host):
    for _ in range(20):
        host.allocate("cron", running=False)
    host.ledger.replace(metrics.CLIENT_INFO, {("node", "900"): 1})
    with host.window() as window:
        host.ledger.replace(metrics.CLIENT_INFO, {("node", "901"): 1})
        host.ledger.count(metrics.NODE_UPDATE_EVALS, 20, "default", "cron", "terminal")
        host.sync(200)
    verdict = judge(window)
    assert not verdict.findings and verdict.headline.startswith("The Nomad agent restarted")


@pytest.mark.parametrize(
    ("cause", "words"),
    [("left_cgroup", "left its task's cgroup"), ("never_started", "1.9.4"), (None, "Possibly")],
)
def test_orphans_get_the_cause_that_was_measured(cause, words):
    host = Host("1.6.3")
    task = host.allocate("daemon", running=False).task
    host.gauges[metrics.ORPHANS][task] = 2
    host.ledger.replace(metrics.ORPHAN_INFO, {(*task, cause): 1} if cause else {})
    finding = only(still(host), "orphans")
    assert owners(finding.culprits) == [task] and words in advice_text(finding)


def test_of_a_task_that_was_started_anew_the_orphans_pid_is_named(host):
    task = host.allocate("httpd").task
    host.gauges[metrics.ORPHANS][task] = 1
    host.ledger.replace(metrics.ORPHAN_PROCESS_INFO, {(*task, "77"): 1})
    assert only(still(host), "orphans").culprits[0].members[0].pid == 77


def test_tasks_without_an_agent(host):
    host.allocate("web")
    del host.pids[AGENT]
    assert names(only(still(host), "agent-down").victims) == ["web"]


def test_no_kind_follows_from_itself():
    assert set(TopologicalSorter({name: kind.follows for name, kind in KINDS.items()}).static_order()) == set(
        KINDS
    )


def test_a_kill_outlives_its_series_in_a_long_window(host):
    task = host.allocate("brief", running=False).task
    window = steps(host, lambda step: host.charge(metrics.OOM_KILLS, task, step == 0), count=70)
    assert not window.now(metrics.OOM_KILLS).total() and len(window.samples) <= 33
    assert names(only(window, "oom").culprits) == ["brief"]


def test_earlier_events_and_dropped_counts_are_notes(host):
    host.charge(metrics.OOM_KILLS, host.allocate("leaky").task, 2)
    with host.window() as window:
        host.ledger.drop("series")
    verdict = judge(window)
    assert not verdict.findings
    assert verdict.notes == [
        "The agent dropped counts (series), so culprits may be missing.",
        "Before this window, the agent counted 2 OOM kills (leaky).",
    ]


def test_busy_helpers_are_summed_by_job(host):
    allocations = [host.allocate("tiny") for _ in range(60)]
    with host.window() as window:
        host.use_cpu(AGENT, 5)
        for allocation in allocations:
            host.use_cpu(allocation.executor, 1)
    finding = only(window, "nomad-overhead")
    assert names(finding.culprits) == ["tiny", "agent"] and len(finding.culprits[0].members) == 60


@pytest.mark.parametrize(("gibibytes", "expected"), [(4, ["warning"]), (16, ["info"]), (256, [])])
def test_idle_helpers_memory_is_set_against_the_hosts(host, gibibytes, expected):
    host.ledger.replace(metrics.HOST_MEMORY, {(): gibibytes * GIB})
    host.ledger.replace(metrics.HOST_MEMORY_AVAILABLE, {(): (gibibytes - 3) * GIB})
    for allocation in [host.allocate("tiny") for _ in range(36)]:
        host.gauges[metrics.MEMORY_ANON] |= {allocation.executor: 28 * MIB, allocation.logmon: 28 * MIB}
    findings = judge(still(host)).findings.values()
    assert [each.severity for each in findings] == expected
    for finding in findings:
        assert names(finding.culprits)[0] == "tiny" and "collection_interval" not in advice_text(finding)


def test_a_task_that_a_busy_agent_starves_is_part_of_that_story(host):
    caller, small = host.allocate("shipper").task, host.allocate("small").task
    with host.window() as window:
        busy_host(host, 1)
        host.use_cpu(AGENT, 65 * 3.5)
        host.charge(metrics.API_RESPONSE_BYTES, caller, 65 * 90e6, "4646")
        host.charge(metrics.CPU_WAIT_SECONDS, small, 40 * SECOND)
    verdict = judge(window)
    assert verdict.findings["cpu-starved"].part_of == "nomad-overhead"
    assert verdict.headline == "Job shipper keeps the Nomad agent busy through its API."


def test_a_busy_agent_is_blamed_on_its_caller(host):
    caller = host.allocate("shipper").task
    with host.window() as window:
        host.use_cpu(AGENT, 65 * 1.22)
        host.charge(metrics.API_RESPONSE_BYTES, caller, 65 * 30e6, "4646")
        host.charge(metrics.API_RESPONSE_BYTES, Owner("host", process="prometheus"), 65 * 5e3, "4646")
    assert owners(only(window, "nomad-overhead").culprits) == [caller]


@pytest.mark.parametrize("state", ["down", "switched off"])
@pytest.mark.parametrize("probe", metrics.PROBES)
def test_a_missing_signal_is_unknown_and_never_healthy(host, probe, state):
    host.allocate("busy", mhz=2000 if probe == "usage" else 100)
    host.probes[probe] = 0
    if state == "switched off":
        del host.probes[probe]
    with host.window() as window:
        if state == "down":
            host.probes[probe] = 1
    verdict = judge(window)
    dependent = {name for name, kind in KINDS.items() if any(metric.probe == probe for metric in kind.needs)}
    assert dependent <= verdict.unknown.keys() and not verdict.findings
    assert set(verdict.unknown.values()) <= {f"the {probe} probe is {state}"}


def test_a_probe_that_comes_back_does_not_count_its_past(host):
    host.charge(metrics.PROC_SCANS, host.allocate("web").task, 10**6)
    host.probes["procscan"], host.ledger.withheld = 0, {metrics.PROC_SCANS}
    with host.window() as window:
        host.probes["procscan"], host.ledger.withheld = 1, ()
    assert list(judge(window).unknown) == ["proc-scans"]


def test_without_the_speed_of_a_core_reservations_are_unknown(host):
    host.allocate("idle", mhz=2000)
    host.ledger.replace(metrics.CORE_HERTZ, {})
    assert judge(still(host)).unknown.keys() == {"cpu-over-reservation", "cpu-under-reservation"}


def test_one_reading_is_unknown(host):
    assert judge(Window(host.sample())).unknown.keys() == KINDS.keys()


@pytest.mark.parametrize("every_culprit", [False, True])
def test_the_worst_comes_first_and_the_text_fits(monkeypatch, every_culprit):
    monkeypatch.setenv("COLUMNS", "80")
    host = BusyHost(90)
    with host.window(2) as window:
        host.charge(metrics.OOM_KILLS, host.allocate("j" * 200, "t" * 200).task, 1)
    verdict = judge(window)
    severities = [finding.severity for finding in verdict.findings.values()]
    assert (severities[0], severities[-1]) == ("critical", "info")
    assert max(map(len, as_lines(window, verdict, every_culprit=every_culprit))) <= 80
    for finding in as_json(window, verdict)["findings"]:
        shares = [culprit["share"] for culprit in finding["culprits"]]
        assert shares == sorted(shares, reverse=True)
