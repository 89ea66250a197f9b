"""The count of everything that crosses between sites and the coordinator."""

from collections import Counter

import pandas as pd

from distad.serialization.codec import Size

COORDINATOR = "coordinator"


class Ledger:
    def __init__(self) -> None:
        self.rounds = 0
        self._bytes: Counter[tuple[int, str, str, str]] = Counter()
        self._rows: Counter[tuple[int, str, str, str]] = Counter()

    def record(self, sender: str, receiver: str, size: Size, *, played: bool = False) -> None:
        """Enter a message under the coming round, or under the one just `played`."""
        if sender == receiver:
            return
        is_instruction = sender == COORDINATOR and size.kind == "summary"
        kind = "model" if is_instruction else size.kind
        entry = (self.rounds + (not played), sender, receiver, kind)
        self._bytes[entry] += size.bytes
        self._rows[entry] += size.rows

    def totals(self) -> dict[str, int]:
        return {"rounds": self.rounds, "bytes": self._bytes.total(), "rows": self._rows.total()}

    def to_frame(self) -> pd.DataFrame:
        entries = [(*entry, count, self._rows[entry]) for entry, count in self._bytes.items()]
        frame = pd.DataFrame(
            entries, columns=["round", "sender", "receiver", "kind", "bytes", "rows"]
        )
        return frame.astype({"round": "int64", "bytes": "int64", "rows": "int64"})
