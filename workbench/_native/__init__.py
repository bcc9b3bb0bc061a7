"""The compiled modules, built from ``native/``."""

import sys
from pathlib import Path

# Python started in a checkout finds this source folder first, but an install puts the compiled
# modules in site-packages. Look there as well.
__path__ += [str(p) for entry in sys.path if (p := Path(entry, "workbench", "_native")).is_dir()]
