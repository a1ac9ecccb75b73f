"""Matrix products of packed weights, for every weight type and instruction set."""
