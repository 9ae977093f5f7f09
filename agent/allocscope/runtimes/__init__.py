"""The ways in which a task runs without an executor: one file for each, behind runtime.py's interface."""
