"""Checkpoints: a model's whole training state, in a form that does not depend on the layout.

Only `state` and `saving` need TensorFlow.
"""
