"""The readings that the agent keeps, in memory and on disk. docs/history-format.md describes the files."""
