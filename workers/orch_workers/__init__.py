"""One worker per node: finds ranks, runs samplers, reduces and uploads. Internal."""
