"""Finding the best buckets."""
