"""`allocscope report`. NumPy and XlsxWriter are optional and slow to load, so --help does without them."""

import argparse
import os
import shlex
import sys
from importlib.util import find_spec

from allocscope.errors import UserError
from allocscope.report.options import add_arguments

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    if not (find_spec("numpy") and find_spec("xlsxwriter")):
        remedy = f"run {shlex.quote(sys.executable)} -m pip install numpy xlsxwriter"
        raise UserError("the report needs NumPy and XlsxWriter", remedy)
    # NumPy would start a spinning thread for each core, for linear algebra that is never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from allocscope.report.run import run

    return run(args)
