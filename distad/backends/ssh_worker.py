"""A worker started over SSH. Its settings go through standard input.

Dask's own SSH worker puts the whole configuration on the remote command line, where every user of
that host can read it.
"""

import json
import shlex
from typing import Any

import dask
from distributed.deploy.ssh import Process

from distad.backends.worker_config import INHERITED_CONFIG
from distad.errors import SiteError

# Free of characters that a POSIX shell or cmd.exe expands between double quotes.
_BOOTSTRAP = (
    f"import os; os.environ['{INHERITED_CONFIG}'] = input(); "
    "from distributed.cli.dask_spec import main; main([input(), '--spec', input()])"
)


class SshWorker(Process):
    def __init__(
        self,
        scheduler: str,
        *,
        name: str,
        host: str,
        connect_options: dict[str, Any],
        python: str,
        config: dict[str, Any],
        nanny_options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.name = name
        self._host = host
        self._connect_options = connect_options
        self._command = f'{shlex.quote(python)} -c "{_BOOTSTRAP}"'
        options = dict(nanny_options)
        self._process_count = options.pop("n_workers", 1)
        nanny = {"cls": "distributed.Nanny", "opts": options}
        spec = dict.fromkeys(range(self._process_count), nanny)
        self._input = f"{dask.config.serialize(config)}\n{scheduler}\n{json.dumps(spec)}\n"

    async def start(self) -> None:
        import asyncssh

        self.connection = await asyncssh.connect(self._host, **self._connect_options)
        self.proc = await self.connection.create_process(self._command)
        self.proc.stdin.write(self._input)
        started_count, last_line = 0, ""
        while started_count < self._process_count:
            line = await self.proc.stderr.readline()
            if not line:
                raise SiteError(f"the worker on {self._host} exited: {last_line}")
            last_line = line.strip() or last_line
            started_count += "worker at" in line
        await super().start()
