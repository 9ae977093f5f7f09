"""What Nomad looks like: processes, directories, state.db and the HTTP API. No BPF, no metrics."""
