"""torch.profiler's traces: events, then one rank's steps, then all ranks."""
