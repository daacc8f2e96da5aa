"""Recognising and timing collectives."""
