"""Lives in a training process: counts steps and runs in-process profilers."""
