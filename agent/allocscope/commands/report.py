"""`allocscope report`. NumPy and XlsxWriter are optional and slow to load, so --help does without them."""

import argparse
import os
import shlex
import sys
import sysconfig
from importlib.util import find_spec

from allocscope.errors import UserError
from allocscope.report.options import add_arguments

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    if not (find_spec("numpy") and find_spec("xlsxwriter")):
        raise UserError("the report needs NumPy and XlsxWriter", f"run {shlex.join(_install_command())}")
    # NumPy would start a spinning thread for each core, for linear algebra that is never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from allocscope.report.run import run

    return run(args)


def _install_command() -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "numpy", "xlsxwriter"]
    # The packages bring a Python without pip. Any other pip can fetch wheels for it.
    wheels = ["--only-binary=:all:", f"--python-version={sysconfig.get_python_version()}"]
    return [
        "sudo",
        "pip3",
        "install",
        *wheels,
        f"--target={sysconfig.get_path('platlib')}",
        "numpy",
        "xlsxwriter",
    ]
