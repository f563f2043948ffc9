"""Faster ways to compute what stock layers compute. The user's model stays as it is.

On a CPU, `layers` changes which ops a few layers create, and `rewrites` replaces single ops once
they have been differentiated. Where XLA is wanted, `segments` compiles the ops between collectives.
Every choice follows from shapes and dtypes, never from a clock, so that seeded runs repeat.
"""
