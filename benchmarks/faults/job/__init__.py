"""The training job that the benchmark profiles. It never imports orch."""
