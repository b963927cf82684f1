"""One rule per file. Each is a function from a `Comparison` to the suspects that it sees."""
