"""What tells one cause from another: templates' calls, health polling and restarts."""

import time

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.inventory.allocation_metrics import LINGER_SECONDS
from allocscope.model.owner import Owner
from allocscope.nomad.allocation import Digester, parent_job
from allocscope.nomad.wire import WireAllocation
from tests.lab.fake_nomad_state import SECRET, alloc_id, allocation, listed

CHECKED = [{"Name": "web", "Checks": [{"Name": SECRET}]}]
BY_CHECKS, BY_STATES = ({"MaxParallel": 1, "HealthCheck": each} for each in ("checks", "task_states"))


def record_with(group=None, task=None, number=1, **fields):
    record = allocation(number, **fields)
    record["Job"]["TaskGroups"][0] |= group or {}
    record["Job"]["TaskGroups"][0]["Tasks"][0] |= task or {}
    return record


def digest(record, codec=msgspec.json):
    wire = codec.decode(codec.encode(record), type=WireAllocation)
    return Digester((), codec).digest(wire, wire.TaskStates or {}, wire.DeploymentStatus)


def calls(*texts, codec=msgspec.json, **options):
    templates = [{"EmbeddedTmpl": text, **options} for text in texts]
    return digest(record_with(task={"Templates": templates}), codec).spec.tasks[0].consul_calls


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        (0, ['key "a" {{ env "key" }} {{ .key }} {{ $service := $x.node }} {{ nomadService "a" }}']),
        (0, ['{{/* key "a" }} {{ key "b" */}} {{ with secret "a" }}{{ end }} {{ key "never closed"']),
        (1, ['{{key "a"}}\n{{- key `a` | toUpper -}}', '{{ if (key "a") }}{{ end }}']),
        (1, ['{{ keyOrDefault "a" "1" }} {{ keyOrDefault "a" $other }} {{ keyExists "a" }}']),
        (1, ['{{ range ls "a" }}{{ end }}{{ range safeTree "a" }}{{ end }}{{ "}} {{ key `b`" }}']),
        (2, ["{{ range services }}{{ range service .Name }}{{ end }}{{ end }}"]),
        (2, ['{{ "a" | key }} {{ "b" | key }}']),
        (3, ['{{ service "a" }}{{ service "a" "any" }}{{ key (printf "%s" "a") }}']),
        (170, ["".join(f'{{{{key "{number}"}}}}' for number in range(170))]),
    ],
)
def test_consul_calls(expected, texts, codec):
    assert calls(*texts, codec=codec) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *((each, "secrets") for each in ("secrets/a", "./secrets/b/c", "/secrets/a", "local/../secrets/a")),
        *((each, "secrets") for each in ("${NOMAD_SECRETS_DIR}/a", "../other/secrets/a", "private/a")),
        *((each, "disk") for each in ("local/secrets/a", "secrets.env", "../alloc/a", "${NOMAD_TASK_DIR}/a")),
    ],
)
def test_where_a_template_is_rendered(path, expected):
    assert digest(record_with(task={"Templates": [{"DestPath": path}]})).spec.tasks[0].renders == expected


def test_other_delimiters_and_templates_that_render_once():
    assert calls('{{ key "a" }} [[ key "b" ]] [[key "c"]]', LeftDelim="[[", RightDelim="]]") == 2
    assert calls('{{ key "a" }}', Once=True) == 0


@given(st.lists(st.tuples(st.text().filter(lambda text: "{" not in text), st.text())))
def test_each_distinct_key_counts_once_whatever_lies_around_it(parts):
    text = "".join(f"{plain}{{{{ key {msgspec.json.encode(key).decode()} }}}}" for plain, key in parts)
    assert calls(text) == len({key for _, key in parts})


@given(st.lists(st.sampled_from(["{{", "}}", "key", " ", '"', "`", "'", "\\", "/*", "*/", "|", "(", ")"])))
def test_no_text_breaks_the_count(pieces):
    assert 0 <= calls("".join(pieces)) <= pieces.count("key")


@pytest.mark.parametrize(
    ("expected", "group", "fields"),
    [
        ("migrate", {"Update": BY_STATES}, {}),
        ("deployment", {"Update": BY_CHECKS, "Migrate": BY_STATES}, {"DeploymentID": "d"}),
        ("", {"Update": BY_STATES}, {"DeploymentID": "d"}),
        ("", {"Update": BY_CHECKS, "Migrate": BY_STATES}, {}),
        ("", {"Services": [{"Name": "unchecked"}]}, {}),
        ("", {"Services": [CHECKED[0] | {"Provider": "nomad"}]}, {}),
        ("", {}, {"DeploymentStatus": {"Healthy": False}}),
        ("", {}, {"DesiredStatus": "stop"}),
        ("", {}, {"type": "batch"}),
    ],
)
def test_health_polling(expected, group, fields):
    record = record_with({"Services": CHECKED, "Migrate": BY_CHECKS} | group, **fields)
    assert digest(listed(record)).health_poll == expected


def test_a_tasks_checks_are_polled_only_once_it_runs():
    record = record_with({"Migrate": BY_CHECKS}, {"Services": CHECKED})
    assert [digest(each).health_poll for each in (record, listed(record))] == ["", "migrate"]


@pytest.mark.parametrize(("version", "polled"), [("1.10.5", 1), ("1.11.0", 2)])
def test_system_jobs_are_polled_from_1_11_on(file, nomad, start, version, polled):
    nomad.version = version
    file.put(record_with({"Services": CHECKED, "Migrate": BY_CHECKS}))
    file.put(record_with({"Services": CHECKED}, number=2, type="system"))
    file.commit()
    host = start()
    host.expect({version: 1}, "node_info", "nomad_version")
    host.expect({"migrate": polled}, "alloc_consul_watch_info", "reason")


def test_calls_linger_after_their_allocation(file, start):
    record = record_with(task={"Templates": [{"EmbeddedTmpl": f'{{{{key "{SECRET}"}}}}{{{{nodes}}}}'}]})
    file.put(record)
    file.put(record_with(task={"Templates": [{"SourcePath": "local/in"}]}, number=2))
    file.put(record_with(task={"Templates": [{"EmbeddedTmpl": "plain"}]}, number=3))
    file.commit()
    host = start()
    assert SECRET not in host.expect({alloc_id(1): 2}, "task_template_consul_calls", "alloc_id").text
    host.expect({alloc_id(1): 1, alloc_id(2): 1}, "alloc_consul_watch_info", "alloc_id", reason="template")
    file.put(record, "dead", ended_at=time.time())
    file.commit()
    host.expect({"web": 2}, "job_task_lingering_consul_calls", "nomad_job")
    host.expect(0, "task_template_consul_calls")
    host.skip(LINGER_SECONDS + 1)
    host.expect(0, "node_task_lingering_consul_calls")


def test_restarts_count_from_the_first_reading(file, start):
    def events(*kinds):
        return [kind if isinstance(kind, dict) else {"Type": kind} for kind in kinds]

    crash = events("Started", "Terminated", "Restarting")
    by_hand = {"Type": "Restart Signaled", "RestartReason": "User requested task to restart"}
    file.put(allocation(1), restarts=7, events=crash)
    file.commit()
    host = start()
    host.expect(1, "alloc_info")
    file.put(allocation(1), restarts=8, events=crash + events("Started", by_hand, "Terminated", "Restarting"))
    file.commit()
    host.expect({"operator": 1}, "task_restarts_total", "cause")
    file.put(allocation(1), restarts=10, events=events(by_hand, "Terminated", "Restarting") + crash * 2)
    file.commit()
    host.expect({"operator": 1, "exit": 2}, "task_restarts_total", "cause")


@pytest.mark.parametrize(
    ("job_id", "parent_id", "expected"),
    [
        ("a/periodic-17", "a", "a"),
        ("a/periodic-17", "", "a/periodic-17"),
        ("a/periodic-17", None, "a"),
        ("a/b/dispatch-x-17-0a1b2c3d", None, "a/b"),
        ("a/b", None, "a/b"),
    ],
)
def test_parent_job(job_id, parent_id, expected):
    assert parent_job(job_id, parent_id) == expected


@pytest.mark.parametrize(
    ("task", "is_timed"),
    [
        ({}, True),
        ({"Vault": {}}, False),
        ({"Artifacts": [{}]}, False),
        ({"Templates": [{}]}, False),
        ({"Kind": "connect-native:web"}, False),
    ],
)
def test_chroot_without_a_logger_is_timed_to_the_executor_or_has_no_time(file, start, task, is_timed):
    host = start()
    building = {"Type": "Task Setup", "Message": "Building Task Directory", "Time": time.time_ns()}
    file.put(record_with(task=task | {"LogConfig": {"Disabled": True}}), "pending", events=[building])
    file.commit()
    host.expect({alloc_id(1): 1}, "chroot_builds_total", "alloc_id")
    host.skip(100)
    host.registry.name(host.registry.mint("executor"), Owner("executor", alloc_id(1), "main"))
    scrape = host.scrape()
    assert ("chroot_build_seconds_total" in scrape.text) == is_timed
    assert not is_timed or scrape.value("chroot_build_seconds_total") >= 100


def test_chroot_is_timed_from_its_event_to_the_logger(file, start):
    host = start()
    building = {"Type": "Task Setup", "Message": "Building Task Directory", "Time": time.time_ns()}
    tasks = {1: {}, 2: {"Vault": {}}, 3: {"Driver": "raw_exec"}}
    for number, task in tasks.items():
        file.put(record_with(task=task, number=number), "pending", events=[building])
    file.put(allocation(4), events=[building | {"Time": 1}])
    file.commit()
    host.expect({alloc_id(1): 1, alloc_id(2): 1}, "chroot_builds_total", "alloc_id")
    host.skip(100)
    for number in (1, 1, 2, 3, 4):
        host.registry.name(host.registry.mint("logmon"), Owner("logmon", alloc_id(number), "main"))
    seconds = host.scrape().by("chroot_build_seconds_total", "alloc_id")
    assert seconds.keys() == {alloc_id(1)}
    assert 100 <= seconds[alloc_id(1)] <= 100 + time.time() - building["Time"] / 1e9
