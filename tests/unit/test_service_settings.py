"""`allocscope check` reads the service's settings."""

import argparse
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.commands.checks.service import adopt_settings, parse
from allocscope.settings import Settings, from_arguments

SHIPPED = Path(__file__).parents[2] / "systemd/allocscope.env"


@pytest.fixture
def file(tmp_path):
    text = "\ufeff# Settings\r\nALLOCSCOPE_A = '1 2'\r\n"
    text += "#ALLOCSCOPE_B=1\r\nALLOCSCOPE_C=file\r\nNOMAD_ADDR=service\r\nPATH=x"
    (tmp_path / "allocscope.env").write_bytes(text.encode())
    (tmp_path / "nomad-token").touch()
    return tmp_path / "allocscope.env"


def test_the_shell_wins_and_the_file_fills_in(file):
    environ = {"ALLOCSCOPE_C": "shell"}
    assert [result.status for result in adopt_settings(environ, file)] == ["ok"]
    assert environ == {
        "ALLOCSCOPE_A": "1 2",
        "ALLOCSCOPE_C": "shell",
        "NOMAD_ADDR": "service",
        "CREDENTIALS_DIRECTORY": str(file.parent),
    }


@pytest.mark.parametrize("name", ["NOMAD_ADDR", "NOMAD_TOKEN"])
def test_a_token_never_meets_an_address_from_elsewhere(file, name):
    environ = {name: "shell"}
    list(adopt_settings(environ, file))
    assert environ == {name: "shell", "ALLOCSCOPE_A": "1 2", "ALLOCSCOPE_C": "file"}


@pytest.mark.parametrize(
    "text", ["export ALLOCSCOPE_A=1", "ALLOCSCOPE_A: 1", "\ufeffALLOCSCOPE_A=1", "NOMAD_REGION=eu  # ours"]
)
def test_a_line_that_systemd_would_misread_is_named(file, text):
    file.write_text(text)
    (result,) = adopt_settings({}, file)
    assert (result.status, "line 1 of" in result.detail) == ("warning", True)


def test_without_the_file_nothing_is_said(tmp_path):
    assert list(adopt_settings({}, tmp_path / "absent")) == []


def test_the_shipped_file_sets_nothing_and_each_example_works():
    assert parse(SHIPPED.read_text()) == {}
    examples = parse(re.sub(r"(?m)^#(?=ALLOCSCOPE_)", "", SHIPPED.read_text()))
    examples["ALLOCSCOPE_CONSUL_PORT"] += ",1"
    for name, value in examples.items():
        assert from_arguments(argparse.Namespace(), {name: value}) != Settings()


@given(st.text("AB_=#;'\" \r\n\0é"))
def test_any_text_gives_variables_that_an_environment_can_hold(text):
    for name, value in parse(text).items():
        assert name.isidentifier()
        assert not {"\0", "\n"} & set(value)
