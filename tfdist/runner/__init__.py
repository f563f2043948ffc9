"""`tfdist.run`: a function on fresh workers, from a script or a notebook."""

from tfdist.runner.caller import run

__all__ = ["run"]
