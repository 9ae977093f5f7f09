"""`allocscope report`. NumPy and XlsxWriter are optional and slow to load, so --help does without them."""

import argparse
from importlib.util import find_spec

from allocscope.errors import UserError
from allocscope.report.options import add_arguments

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    if not (find_spec("numpy") and find_spec("xlsxwriter")):
        raise UserError("the report needs NumPy and XlsxWriter; run pip install '.[report]' in a checkout")
    from allocscope.report.run import run

    return run(args)
