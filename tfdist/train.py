"""`python -m tfdist.train`: trains an image classifier. See `--help`."""

import sys

from tfdist.trainer import command

if __name__ == "__main__":
    sys.exit(command.main(sys.argv[1:]))
