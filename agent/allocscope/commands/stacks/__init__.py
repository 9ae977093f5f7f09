"""The parts of `explain`: record stacks, name their addresses, and show them."""
