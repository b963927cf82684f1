"""`orch up`: a supervisor that keeps a Ray node, a controller, or both, running on this host."""
