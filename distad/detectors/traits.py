"""What a detector declares about itself. This drives the CLI, the tests and the manual."""

from dataclasses import dataclass

MODEL_EXCHANGE = "model-exchange"
DISTRIBUTED_KNN = "distributed-knn"
DATA_EXCHANGE = "data-exchange"
CENTRALISED = "centralised"
LOCAL = "local"

STRATEGIES = (MODEL_EXCHANGE, DISTRIBUTED_KNN, DATA_EXCHANGE, CENTRALISED, LOCAL)
ROWS_STAY_HOME = (MODEL_EXCHANGE, LOCAL)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """`rounds` and `sends` describe the fit under `strategy`, the detector's own way across sites.

    - `exact`: the result does not depend on the split.
    - `unit_free`: nor on shifting or scaling a column.
    - `reveals_values`: some summaries, such as a maximum or a median, are cells' own values.
    - `mergeable`: models that were fitted apart merge into the centralised one.
    - `textbook_limit`: the default threshold is a classical cut-off for each column.
    - `categories`: when text columns are features: "never", "if named" or "always".
    - `takes_dates`: columns of dates are features, as seconds since 1970.
    - `counts_only`, `most_rows`: the data that the method is defined for.
    - `compares_at_times`: `key` can name its context, and with `time` each time is a segment.
    """

    name: str
    family: str
    finds: str
    rounds: str
    sends: str
    assumes: str = ""
    strategy: str = MODEL_EXCHANGE
    exact: bool = True
    unit_free: bool = True
    reveals_values: bool = False
    mergeable: bool = False
    textbook_limit: bool = False
    categories: str = "never"
    takes_dates: bool = False
    counts_only: bool = False
    most_rows: int | None = None
    compares_at_times: bool = False

    @property
    def strategies(self) -> tuple[str, ...]:
        return self.strategy, DATA_EXCHANGE, CENTRALISED, LOCAL
