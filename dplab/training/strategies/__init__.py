"""Ways of keeping replicas in step. They hold no timing code: their process group takes the times."""
