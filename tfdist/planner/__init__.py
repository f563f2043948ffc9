"""`tfdist.plan`: predicts the memory, traffic and time of each layout, from one traced step."""

from tfdist.planner.search import plan

__all__ = ["plan"]
