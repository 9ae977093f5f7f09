"""The readings that the agent keeps, in memory and in files. docs/history.md describes the format."""
