"""Data sets. Readers map an index to a record; `streams` turns indices into batches.

Only `streams` needs TensorFlow, so that bad files are reported before it loads.
"""

from tfdist.data.catalog import NAMES, load
from tfdist.data.records import ImageSet, Records

__all__ = ["NAMES", "ImageSet", "Records", "load"]
