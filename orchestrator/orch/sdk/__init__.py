"""The Python SDK. Its public names are those of the `orch` package."""
