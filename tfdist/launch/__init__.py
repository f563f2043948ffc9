"""Starts the workers of a job on this host, and sees that none outlives it."""
