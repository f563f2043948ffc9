"""`python -m tfdist.upload`: sends a run to Weights & Biases. See `--help`."""

import sys

from tfdist.trainer.commands.upload import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
