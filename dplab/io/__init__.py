"""Run files, recordings, profiler traces and nccl-tests output."""
