"""The exchange: one file for each run, round and site, in any location that fsspec can reach.

The files of all runs are in one directory, so that no site has to write in another's directory.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from distad.errors import InputError, SiteError
from distad.federation.keys import compute_digest
from distad.io.storage import describe_failure, open_file_system, without_credentials

_MAX_CONCURRENT_READS = 32


class Store:
    def __init__(self, url: str, run: str) -> None:
        self.location = without_credentials(url)
        self._run = run
        with self._report_failures():
            self._system, self._root = open_file_system(url)
        self._pool = ThreadPoolExecutor(_MAX_CONCURRENT_READS)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def get_path(self, round_number: int, site: str) -> str:
        site_id = compute_digest(self._run.encode(), site.encode()).hex()[:16]
        return f"{self._root.rstrip('/')}/{self._run}.{round_number:05}.{site_id}"

    def require_unused_run(self, site: str) -> None:
        if self.read(0, [site], 1) != [None]:
            raise self._create_reuse_error()

    def create_directory(self) -> None:
        """An object store has no directories, and a bucket is not distad's to create."""
        if not self._system.async_impl:
            with self._report_failures():
                self._system.makedirs(self._root, exist_ok=True)

    def write(self, round_number: int, site: str, data: bytes) -> None:
        """Readers wait for a file that is shorter than its header says, so no rename is needed."""
        with self._report_failures():
            self._system.pipe_file(self.get_path(round_number, site), data)

    def read(self, round_number: int, sites: Sequence[str], max_size: int) -> list[bytes | None]:
        """The first `max_size` bytes of each site's file, or None where there is none yet."""

        def read_file(site: str) -> bytes | None:
            try:
                path = self.get_path(round_number, site)
                return self._system.cat_file(path, start=0, end=max_size)
            except FileNotFoundError:
                return None

        with self._report_failures():
            return list(self._pool.map(read_file, sites))

    def _create_reuse_error(self) -> InputError:
        return InputError(
            f"this site has already taken part in a run named {self._run!r} in {self.location}; "
            "every site must give a new --run"
        )

    @contextmanager
    def _report_failures(self) -> Iterator[None]:
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:
            cause = describe_failure(error)
            raise SiteError(f"the exchange {self.location} cannot be used: {cause}") from None
