"""`python -m tfdist.average`: averages a run's checkpoints. See `--help`."""

import sys

from tfdist.trainer.commands.average import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
