import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope import settings
from allocscope.errors import UserError


def parse(*argv, **environ):
    parser = argparse.ArgumentParser()
    settings.add_arguments(parser)
    return settings.from_arguments(parser.parse_args(argv), environ)


def test_nothing_given_is_the_defaults():
    assert parse(ALLOCSCOPE_CONSUL_PORT=" ") == settings.Settings()


def test_a_flag_wins_over_its_variable():
    given = parse(
        "--consul.port=1", "--consul.port=2,1", ALLOCSCOPE_CONSUL_PORT="3", ALLOCSCOPE_JOB_META="a, b\r"
    )
    assert (given.consul_ports, given.meta_keys) == ((1, 2), ("a", "b"))


def test_a_flag_that_takes_one_value_refuses_a_second():
    with pytest.raises(UserError, match="listen-address is given twice"):
        parse("--web.listen-address=:1", "--web.listen-address=:2")


def test_a_comment_that_systemd_left_in_a_value_is_refused():
    with pytest.raises(UserError, match="ALLOCSCOPE_JOB_META has a comment"):
        parse(ALLOCSCOPE_JOB_META="team  # for billing")


def test_history_goes_to_the_state_directory_unless_told_otherwise():
    assert str(parse(STATE_DIRECTORY="/a:/b").history_directory) == "/a"
    assert str(parse(STATE_DIRECTORY="/a", ALLOCSCOPE_HISTORY_DIR="/c").history_directory) == "/c"
    sizes = [parse(f"--history.size={text}").history_bytes for text in ("0", "1.5GB", "2 MiB", "64m")]
    assert sizes == [0, 1_500_000_000, 2 << 20, 64_000_000]


def test_collectors_are_switched_off_either_way():
    given = parse(
        "--no-collector.usage", ALLOCSCOPE_NO_COLLECTOR_EVALS="True", ALLOCSCOPE_NO_COLLECTOR_FSYNC="0"
    )
    assert given.collectors == settings.Settings().collectors - {"usage", "evals"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--consul.port=65536", "--consul.port is '65536'; give a port"),
        ("--consul.port=", "--consul.port is ''"),
        ("--node.core-mhz=nan", "number of MHz"),
        ("--history.size=256", "such as 256MB"),
        ("--history.size=1kB", "from 100kB on"),
        ("--hooks=kprobe", "one of auto, fentry, events, tracepoint"),
    ],
)
def test_a_bad_value_names_its_flag(argument, message):
    with pytest.raises(UserError, match=message):
        parse(argument)


@given(
    st.sampled_from(["CONSUL_PORT", "NODE_CORE_MHZ", "HOOKS", "HISTORY_SIZE", "NO_COLLECTOR_USAGE"]),
    st.text(),
)
def test_any_text_is_a_setting_or_one_line(name, text):
    try:
        given = parse(**{f"ALLOCSCOPE_{name}": text})
    except UserError as error:
        assert name in str(error) and "\n" not in str(error)
    else:
        assert all(0 < port < 65536 for port in given.consul_ports)
