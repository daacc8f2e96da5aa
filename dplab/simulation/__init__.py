"""Predicting a step."""
