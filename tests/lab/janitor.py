"""Removes a lab as soon as its standard input speaks or closes, and so also after its owner has crashed."""

import os
import shutil
import sys

from tests.lab import cgroups

if __name__ == "__main__":
    directory, *groups = sys.argv[1:]
    os.read(0, 1)
    cgroups.destroy(groups)
    shutil.rmtree(directory)
