"""The flags, and what they resolve to. Nothing here opens a connection."""

import argparse
import json
import subprocess
import sys
import sysconfig
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope import cli
from allocscope.errors import UserError
from allocscope.report import environment, options
from tests.unit.report.support import Reply, Server


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(*flags):
    return cli.parse(["report", *flags])


def resolve(name, *flags, **variables):
    return environment.resolve(name, parse(*flags), variables)


SCRIPT_FLAGS = [
    ("-e", "--environments", "a,b"),
    ("-nh", "--nomadHost", "http://127.0.0.1:1"),
    ("-ph", "--prometheusHost", "http://127.0.0.1:2"),
    ("-nca", "--nomadTLSCACertFilename", "ca"),
    ("-nc", "--nomadTLSCertFilename", "cert"),
    ("-nk", "--nomadTLSKeyFilename", "key"),
    ("-fbc", "--nomadFallbackClock", "3000"),
    ("-qst", "--querySleepTime", "2"),
    ("-avg", "--avgKnownNomadClients"),
    ("-d1h", "--disableOneHourQuery"),
    ("-d1d", "--disableOneDayQuery"),
    ("-d7d", "--disableSevenDayQuery"),
    ("-d30d", "--disableThirtyDayQuery"),
    ("-e90d", "--enableNinetyDayQuery"),
]


@pytest.mark.parametrize("flag", SCRIPT_FLAGS, ids=lambda flag: flag[0])
def test_each_of_the_scripts_flags_works_in_both_forms(flag):
    short, long, *value = flag
    assert parse(short, *value) == parse(long, *value) != parse()


@pytest.mark.parametrize(
    ("flags", "windows"),
    [
        ([], [("1 Hr", 30), ("1 Day", 300), ("7 Day", 1800), ("30 Day", 3600)]),
        (["-d1h", "-d7d", "-e90d"], [("1 Day", 300), ("30 Day", 3600), ("90 Day", 21600)]),
    ],
)
def test_windows(flags, windows):
    assert [(each.title, each.step) for each in options.from_arguments(parse(*flags)).windows] == windows


def test_with_environments_the_scripts_hosts_apply():
    found = resolve("prod", "-e", "prod", NOMAD_ADDR="http://127.0.0.1:1")
    assert found.nomad.address == "https://nomad.service.prod-dc1.consul:4646"
    assert found.prometheus.address == "http://prometheus-read.service.prod-dc1.consul:9090"


def test_without_environments_there_is_one_from_the_variables():
    assert environment.names(parse()) == ["default"]
    found = resolve("default", NOMAD_ADDR="http://127.0.0.1:1", NOMAD_TOKEN="t")
    assert (found.nomad.address, found.nomad.token) == ("http://127.0.0.1:1", "t")
    assert found.prometheus.address == "http://127.0.0.1:9090"


def test_an_environments_name_stays_text_in_a_path():
    found = resolve("é/a?b", "-ph", "http://127.0.0.1:1/%env%/prometheus")
    assert found.prometheus.address == "http://127.0.0.1:1/%C3%A9%2Fa%3Fb/prometheus"


def test_environment_names_are_trimmed_and_named_once():
    assert environment.names(parse("-e", " a, b ,a,", "-e", "c")) == ["a", "b", "c"]


def test_each_environment_has_its_own_ca_token_and_address():
    flags = ("-e", "eu-1,us", "-nca", "%env%.pem")
    variables = {"NOMAD_TOKEN": "all", "NOMAD_TOKEN_EU_1": "eu", "NOMAD_ADDR_EU_1": "http://127.0.0.1:1"}
    europe, states = (resolve(name, *flags, **variables).nomad for name in ("eu-1", "us"))
    assert (europe.ca_cert, europe.token, europe.address) == ("eu-1.pem", "eu", "http://127.0.0.1:1")
    assert (states.ca_cert, states.token) == ("us.pem", "all")


@pytest.mark.parametrize(("cert", "key"), [("a.nomad.crt", "a.nomad.key"), ("a.nomad.key", "a.nomad.crt")])
def test_the_default_certificate_and_key_are_told_apart_by_content(tmp_path, cert, key):
    (tmp_path / cert).write_text("-----BEGIN CERTIFICATE-----")
    (tmp_path / key).write_text("-----BEGIN PRIVATE KEY-----")
    found = resolve("a", "-e", "a").nomad
    assert (found.client_cert, found.client_key, found.ca_cert) == (cert, key, "")


@pytest.mark.parametrize("content", [b"abc", b"abc\n", b"\xef\xbb\xbfabc\r\n"])
def test_a_token_file_as_editors_save_it(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert resolve("a", "--prometheus-token-file=token").prometheus.token == "abc"


@pytest.mark.parametrize("content", [b"", "abc".encode("utf-16"), b"a\nb"])
def test_a_token_file_without_a_token(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(UserError, match="one line of UTF-8"):
        resolve("a", "--prometheus-token-file=token")


@given(st.integers(10**9, 1_700_000_000), st.integers(-14 * 60, 14 * 60))
def test_every_spelling_of_an_end_gives_the_same_second(seconds, offset):
    local = datetime.fromtimestamp(seconds, timezone(timedelta(minutes=offset)))
    utc = f"{local.astimezone(UTC):%Y-%m-%dT%H:%M:%S}"
    for text in (str(seconds), f"{seconds}.5", local.isoformat(), f"{utc}Z", f"{utc}.123456789z".lower()):
        assert options.parse_end(text) == seconds


@given(st.text() | st.from_regex(r"[0-9T:Z+. -]{1,30}", fullmatch=True))
def test_any_text_is_an_end_or_a_message(text):
    try:
        assert options.parse_end(text) >= 10**9
    except argparse.ArgumentTypeError as error:
        assert repr(text.strip()) in str(error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--end=2024-05-01T00:00:00"], "no time zone"),
        (["--end=1714521600000"], "future"),
        (["--end=20240501"], "before 2002"),
        (["--end=yesterday"], "neither"),
        (["-o", "report.pdf"], "none of .xlsx"),
        (["--type=cron"], "none of service"),
        (["-fbc", "nan"], "not between"),
        (["-qst", "-1"], "not between"),
        (["--min-history=7"], "such as 7d"),
        (["-e", " ,"], "names nothing"),
        (["--prometheus-header", "A: b\nc: d"], "one line"),
        (["--prometheus-label", 'a"}=b'], "NAME=VALUE"),
        (["--prometheus-label", 'env=~"a.*"'], "only equality"),
        (["-d1h", "-d1d", "-d7d", "-d30d"], "every window"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        options.from_arguments(parse(*flags))


@pytest.mark.parametrize("text", ["env=main", 'env="main"', "env='main'", '{env="main"}', " env = main "])
def test_a_label_in_the_spellings_of_a_shell_and_of_promql(text):
    assert resolve("a", "--prometheus-label", text).labels == {"env": "main"}


@given(st.dictionaries(st.from_regex(r"[a-z_]+", fullmatch=True), st.text('a,="\\{} é'), min_size=1))
def test_matchers_give_back_their_labels(labels):
    text = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    assert resolve("a", "--prometheus-label", f"{{{text}}}").labels == labels


def run_without(modules, *flags):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import allocscope.__main__"
    return subprocess.run([sys.executable, "-c", code, "report", *flags], capture_output=True, text=True)


def test_help_needs_no_library():
    result = run_without(["numpy", "xlsxwriter", "rich", "msgspec", "ssl"], "-h")
    assert result.returncode == 0 and "%env%" in result.stdout and "%%" not in result.stdout


@pytest.mark.parametrize(
    ("missing", "command"),
    [([], f"{sys.executable} -m pip install"), (["pip"], f"--target={sysconfig.get_path('platlib')}")],
)
def test_without_the_extra_one_line_says_what_to_install(missing, command):
    result = run_without(["xlsxwriter", *missing], "-nh", "http://127.0.0.1:1", "-ph", "http://127.0.0.1:1")
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and f"{command} numpy xlsxwriter" in result.stderr


def test_it_runs_without_what_only_linux_has(tmp_path):
    jobs = [{"ID": "a", "JobSummary": {"Summary": {"g": {}}}}]
    replies = {"/v1/jobs": jobs, "/v1/job/a": {"TaskGroups": [{"Name": "g"}]}, "/api/v1/series": {"data": []}}
    with Server(
        lambda request: Reply(body=replies.get(request.path, {} if "operator" in request.path else []))
    ) as both:
        unix = ["fcntl", "pwd", "grp", "resource", "termios", "pyroute2", "allocscope.kernel"]
        result = run_without(unix, "-nh", both.url, "-ph", both.url, "--end=2024-05-01T12:00:00+02:00")
    assert (result.returncode, result.stderr.count("Prometheus has no CPU metrics")) == (2, 1), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == [
        "container_env_snapshot_as_of-20240501T100000Z.xlsx"
    ]
