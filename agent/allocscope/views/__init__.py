"""The commands that present what the agent measured."""
