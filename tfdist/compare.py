"""`python -m tfdist.compare`: sets methods for slow links side by side. See `--help`."""

import sys

from tfdist.trainer.commands.compare import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
