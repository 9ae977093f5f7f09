"""The parts of `allocscope check`."""
