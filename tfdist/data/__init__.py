"""Data sets. Readers map an index to a record; `streams` turns indices into batches.

The names below do not load TensorFlow, so that bad files are reported before it loads. The
modules `streams`, `augment` and `mixing` do, and so does a set from TensorFlow Datasets.
"""

from tfdist.data.catalog import NAMES, describe, guess, load
from tfdist.data.description import Description
from tfdist.data.records import Records
from tfdist.data.sets import ImageSet, generated

__all__ = ["NAMES", "Description", "ImageSet", "Records", "describe", "generated", "guess", "load"]
