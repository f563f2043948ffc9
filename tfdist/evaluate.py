"""`python -m tfdist.evaluate`: scores a run's checkpoints. See `--help`."""

import sys

from tfdist.trainer.commands.evaluate import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
