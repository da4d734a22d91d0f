"""`python -m tileops`."""

import sys

from tileops.cli import main

sys.exit(main())
