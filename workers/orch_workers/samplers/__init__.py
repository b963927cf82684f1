"""One module for each source of data. `base.Sampler` is what they have in common."""
