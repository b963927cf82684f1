"""Pure functions that read, reduce, merge and diagnose. Internal: the public API is in `orch`."""
