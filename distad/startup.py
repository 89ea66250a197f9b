"""Loading the libraries for the command, where that takes longer than a small job does."""

import gc
import sys
from importlib import import_module


def load_for_command() -> None:
    if "distad.pipeline.kinds" in sys.modules:
        return
    gc.disable()  # The libraries leave no garbage, and looking for it would add a quarter.
    import_module("distad.pipeline.kinds")
    import_module("distad.report.files")
    gc.freeze()
    gc.enable()
