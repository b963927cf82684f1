"""Session specs and manifests, the key layout, reads and writes. Internal."""
