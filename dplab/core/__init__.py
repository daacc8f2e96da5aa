"""What a run is and what its numbers mean. No torch, no UI."""
