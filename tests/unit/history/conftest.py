import json
import sys

import pytest

from allocscope import cli
from tests.lab.recording import stormy_night


@pytest.fixture(scope="session")
def night(tmp_path_factory):
    """The directory with its history, and the allocation that polls."""
    directory = tmp_path_factory.mktemp("night")
    return directory, stormy_night(directory)


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs allocscope in this process. It gives the exit status, and the JSON or else the text."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["allocscope", *map(str, arguments)])
        status = cli.main()
        out, err = capfd.readouterr()
        return status, json.loads(out) if out.startswith("{") else out + err

    return run
