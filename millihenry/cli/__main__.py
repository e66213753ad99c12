"""`python -m millihenry.cli`."""

import sys

from millihenry.cli import main

sys.exit(main())
