"""The program of a worker that runs tests."""

import sys

from tests.support import workers

workers.serve(*sys.argv[1:])
