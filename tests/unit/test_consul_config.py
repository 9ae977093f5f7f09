"""The settings that are taken from Consul's and Nomad's configuration files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.nomad.config_files import disables_render_sandbox, flag_values, without_comments
from allocscope.nomad.consul_config import connection_limit, remote_consul_ports
from allocscope.nomad.processes import ProcFs

PID = 7


@pytest.fixture
def process(tmp_path):
    def start(*arguments, **files):
        """Its working directory is /etc, which holds the files. In their names, __ is a slash and _ a dot."""
        home = tmp_path / str(PID)
        for name, text in {"unused": "", **files}.items():
            path = home / "root/etc" / name.replace("__", "/").replace("_", ".")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        (home / "cwd").symlink_to("/etc")
        (home / "cmdline").write_text("\0".join(["program", "agent", *arguments, ""]))
        return ProcFs(str(tmp_path)), PID

    return start


def limit(value):
    return f"limits {{\n  http_max_conns_per_client = {value}\n}}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", 200),
        (limit(4000), 4000),
        (limit(-1), 0),
        (limit('"50"'), 50),
        ("\ufeff" + limit(300).replace("\n", "\r\n"), 300),
        (b"# caf\xe9\n" + limit(300).encode(), 300),
        (json.dumps({"limits": {"http_max_conns_per_client": 9}}), 9),
        (f"/* {limit(1)} */ # http_max_conns_per_client = 2\n // http_max_conns_per_client = 3", 200),
        ('ui_url = "https://consul/#top"  limits { http_max_conns_per_client = 5 }', 5),
        ("limits { rpc_max_conns_per_client = 100 }", 200),
    ],
)
def test_the_cap(process, text, expected):
    assert connection_limit(*process("-config-file=/etc/c.hcl", c_hcl=text)) == expected


def test_the_last_file_of_a_directory_wins(process):
    files = {
        "d__b_json": '{"limits":{"http_max_conns_per_client":2}}',
        "d__a_hcl": limit(1),
        "d__c_bak": limit(3),
    }
    assert connection_limit(*process("--config-dir", "d", **files)) == 2


def test_the_command_line_wins(process):
    assert connection_limit(*process("-hcl", limit(8), "-config-file", "c.hcl", c_hcl=limit(1))) == 8


def test_the_cap_is_unknown_without_its_file(process):
    assert connection_limit(*process("-config-dir=/etc/removed")) is None


def test_the_cap_is_unknown_beyond_what_is_read(process):
    assert connection_limit(*process("-config-file=c.hcl", c_hcl=" " * (1 << 21) + limit(1))) is None


@pytest.mark.parametrize(
    ("text", "ports"),
    [
        ('consul { address = "consul.example:8500" }', {8500}),
        (
            'consul {\n grpc_address = "h:8502"\n task_identity { ttl = "1h" }\n address = "https://h:443"\n}',
            {443},
        ),
        (json.dumps({"consul": [{"name": "a}", "address": "[2001:db8::1]:18500"}]}), {18500}),
        ('consul { address = "127.0.0.1:8500" } consul { address = "localhost:1" }', set()),
        ('consul { address = "unix:///run/consul.sock" }', set()),
        ('consul { address = "h:port" }', set()),
        ('consul { ssl = true } vault { address = "https://vault:8200" }', set()),
        ('consul {\n # address = "h:8500"\n}', set()),
    ],
)
def test_where_nomad_looks_for_consul(process, text, ports):
    assert remote_consul_ports(*process("-config=n.hcl", n_hcl=text)) == ports


def test_nomads_flag(process):
    assert remote_consul_ports(*process("-consul-address", "h:8501")) == {8501}


@given(st.lists(st.sampled_from(['"', "#", "/", "*", "\\", "\n", "a"]), max_size=20).map("".join))
def test_strings_survive_and_comments_do_not(text):
    quoted = json.dumps(text)
    comment = text.replace("*/", "*_/").replace("\n", "")
    assert without_comments(f"{quoted}#{comment}\n/*{comment} */{quoted}") == f"{quoted} \n {quoted}"


@given(st.text().filter(lambda text: not text.startswith("-")), st.sampled_from(["-", "--"]), st.booleans())
def test_a_flag_in_any_spelling(value, dashes, joined):
    words = [f"{dashes}config={value}"] if joined else [f"{dashes}config", value]
    assert list(flag_values(["agent", "-config-dir=x", *words, "-dev"], ["config"])) == [value]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("client { template { disable_file_sandbox = true } }", True),
        (json.dumps({"client": {"template": {"disable_file_sandbox": True}}}), True),
        ("\ufeffclient {\r\n template {\r\n disable_file_sandbox=true\r\n}\r\n}", True),
        ("client { template { disable_file_sandbox = false } }", False),
        ("# disable_file_sandbox = true", False),
    ],
)
def test_render_sandbox(process, text, expected):
    assert disables_render_sandbox(*process("-config=nomad.hcl", nomad_hcl=text)) == expected


def test_render_sandbox_is_in_doubt_once_the_file_has_gone(process):
    assert disables_render_sandbox(*process("-config=gone.hcl"))
