import json

from hypothesis import given
from hypothesis import strategies as st

from allocscope.kernel.layouts.owners import Cgroup, decode_announcement
from allocscope.nomad import consul_checks, paths
from allocscope.runtimes import docker, podman
from allocscope.runtimes.nomad_cgroup import parse_task_cgroup
from allocscope.runtimes.runtime import Task, option, parse_container_name

allocs = st.uuids().map(str)
tasks = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1)
directories = st.lists(tasks | allocs, max_size=3).map(lambda parts: "".join(f"/{part}" for part in parts))
ALLOC = "0f5c2d1e-aaaa-bbbb-cccc-0123456789ab"
CONTAINER = "c0" * 32


@given(directories, allocs, tasks)
def test_every_form_of_an_executors_argument(directory, alloc, task):
    old, new = f"{directory}/{alloc}/{task}/{task}-executor.out", f"{directory}/{alloc}/{task}/executor.out"
    forms = {
        old: None,
        json.dumps({"LogFile": old, "LogLevel": "debug"}): None,
        json.dumps({"LogFile": new, "CpuTotalTicks": 8000}, ensure_ascii=False): None,
        json.dumps({"LogFile": new, "Compute": {"tc": 0, "nc": 0}}): None,
        json.dumps({"LogFile": new, "Compute": {"tc": 7500, "nc": 3}, "Later": [1]}): 2_500_000_000,
    }
    for argument, hertz in forms.items():
        assert paths.parse_executor_argument(argument) == ((directory, alloc, task), hertz)


@given(directories, allocs, tasks, st.sampled_from(["stdout", "stderr"]), st.sampled_from(["", " (deleted)"]))
def test_logs(directory, alloc, task, stream, deleted):
    for name in (f".{task}.{stream}.fifo", f"{task}.{stream}.12"):
        assert paths.parse_log(f"{directory}/{alloc}/alloc/logs/{name}{deleted}") == (directory, alloc, task)


@given(allocs, tasks)
def test_task_cgroups(alloc, task):
    for cgroup in (f"/nomad/{alloc}.{task}", f"/nomad.slice/share.slice/{alloc}.{task}.scope"):
        assert parse_task_cgroup(*cgroup.split("/")[-2:]) == (alloc, task)
        assert paths.private_cgroup([f"{cgroup}/inner"]) == cgroup
        assert parse_task_cgroup("default", cgroup.split("/")[-1]) is None


@given(allocs, tasks)
def test_container_names(alloc, task):
    assert parse_container_name(f"{task}-{alloc}") == (alloc, task)
    assert parse_container_name(f"{task}-{alloc}x") is None


def test_dockers_cgroups():
    names = [f"docker-{CONTAINER}.scope", CONTAINER, f"libpod-{CONTAINER}.scope", "../" * 21 + "a"]
    assert [docker.is_dockers(Cgroup(0, 0, "", name)) for name in names] == [True, True, False, False]


def container(name, labels):
    config = {"Env": [f"NOMAD_ALLOC_ID={ALLOC}", "NOMAD_TASK_NAME=web"], "Labels": labels}
    return docker.parse_container(json.dumps({"Name": name, "Config": config}).encode())


def test_a_container_needs_nomads_name_and_label():
    label = {"com.hashicorp.nomad.alloc_id": ALLOC}
    decoy = ALLOC.replace("a", "e")
    assert container(f"/web-{decoy}-{ALLOC}", label) == (ALLOC, f"web-{decoy}")
    assert container(f"/nomad_init_{ALLOC}", label) == (ALLOC, "")
    assert (
        container(f"/web-{ALLOC}", None)
        is container("/web", label)
        is container(f"/w-{decoy}", label)
        is None
    )


@given(st.lists(st.sampled_from(["-id", "-n", "word"])))
def test_an_option_is_the_word_after_its_name(words):
    assert option(["-c", CONTAINER, *words], "-c") == CONTAINER
    assert option([*words, "-c"], "-c") == option(words, "-c") == ""


def test_consuls_record_of_a_check():
    check = {"CheckID": f"_nomad-check-{'1a' * 20}", "ServiceID": f"_nomad-task-{ALLOC}-web-http"}
    assert consul_checks.parse_registration(json.dumps({"Check": check, "Token": "x"}).encode()) == (
        "1a" * 16,
        ALLOC,
    )


json_values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.dictionaries(
        st.sampled_from(["LogFile", "Compute", "Name", "Config", "Check", "tc", "mounts"]), inner
    ),
)


@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()) | st.just(b'{"a":' * 5000))
def test_anything_else_names_nothing(content):
    text = content.decode(errors="replace")
    assert paths.parse_executor_argument(text) is paths.parse_log(text) is None
    assert docker.parse_container(content) is consul_checks.parse_registration(content) is None
    assert not podman.mounts_directory_of(Task(ALLOC, "web"), content)


@given(st.binary(min_size=32 + 288))
def test_any_announcement_decodes_to_text_that_can_be_served(record):
    news = decode_announcement(record)
    assert b"\0" not in "".join([news.command, *news.arguments(), *news.cgroup()[2:]]).encode()
