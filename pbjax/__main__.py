"""`python -m pbjax`."""

import sys

from pbjax.cli import main

sys.exit(main())
