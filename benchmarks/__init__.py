"""Each module measures one subject and yields rows of one table. docs/benchmarks.md gives the methods."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for `support`, which the tests share
