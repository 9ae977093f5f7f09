"""The rules of `diagnose`. Each looks at a window and returns a finding or nothing."""
