"""`python -m stepwell` is the `stepwell` command."""

import sys

from stepwell.tools.main import main

sys.exit(main())
