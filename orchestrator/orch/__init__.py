"""Profile a running distributed PyTorch job."""
