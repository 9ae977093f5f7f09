"""The commands: they wire the other packages together, and present the results."""
