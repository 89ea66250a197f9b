"""Running coroutines side by side, so that what they wait for is served in batches."""

from collections.abc import Awaitable, Generator
from typing import Any


class gather:
    """Await several jobs at once, so that their requests share rounds. Gives a list of results."""

    def __init__(self, *jobs: Awaitable[Any]) -> None:
        self._jobs = jobs

    def __await__(self) -> Generator[list[Any], list[Any], list[Any]]:
        coroutines = [job.__await__() for job in self._jobs]
        results: list[Any] = [None] * len(coroutines)
        inbox: dict[int, Any] = dict.fromkeys(range(len(coroutines)))
        while True:
            waiting = {}
            for index, replies in inbox.items():
                try:
                    waiting[index] = coroutines[index].send(replies)
                except StopIteration as stop:
                    results[index] = stop.value
            if not waiting:
                return results
            answers = iter((yield [request for batch in waiting.values() for request in batch]))
            inbox = {index: [next(answers) for _ in batch] for index, batch in waiting.items()}
