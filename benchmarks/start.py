"""`distad detect` on a CSV file of 1,000 rows, as a whole process, against a PyOD script."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from benchmarks.harness import Line, format_target
from benchmarks.interfaces import make_mixed_table, run_command

SCRIPT = """
import sys
import pandas as pd
from pyod.models.iforest import IForest
table = pd.read_csv(sys.argv[1])
model = IForest().fit(table.to_numpy())
table.assign(score=model.decision_scores_)[model.labels_ == 1].to_csv(sys.argv[2])
"""


def run() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as directory:
        path, out = Path(directory, "rows.csv"), Path(directory, "out")
        pd.DataFrame(make_mixed_table(1000, 8)).add_prefix("x").to_csv(path, index=False)
        ours = partial(run_command, "-m", "distad", "detect", path, "--out", out, "--overwrite")
        theirs = min(
            run_command("-c", SCRIPT, path, Path(directory, "out.csv"))[0] for _ in range(5)
        )
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(Path(directory, "kernels"))):
            first, later = ours()[0], min(ours()[0] for _ in range(5))
    verdict = format_target("1x", later <= theirs)
    yield "A later run", f"{later:.2f} s", f"PyOD {theirs:.2f} s", f"{theirs / later:.2f}x", verdict
    verdict = format_target("at most +15 s", first <= later + 15)
    yield "The first, which compiles", f"{first:.1f} s", "", f"+{first - later:.1f} s", verdict
