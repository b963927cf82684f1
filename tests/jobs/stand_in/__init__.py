"""A stand-in for a GPU, `torch.cuda` and Kineto's CUDA side, which fails as an H100 was seen to.

The real profiler records the host. `install` must be called before the agent is loaded.
"""
