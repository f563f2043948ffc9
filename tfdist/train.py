"""`python -m tfdist.train`: trains an image classifier. See `--help`."""

import sys

from tfdist.trainer.commands.train import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
