"""What communication costs: links, and torch's rule for buckets. No torch."""
