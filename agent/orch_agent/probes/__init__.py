"""The always-on probes. Each is a small class that emits named series by step."""
