"""A cluster file's workers, as calls to Dask's own launchers."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import dask
from distributed import Nanny, Security
from distributed.system import MEMORY_LIMIT

from distad.backends.cluster_file import LOOPBACK, ClusterFile, WorkerGroup
from distad.backends.guard import NO_ROWS_RESOURCE
from distad.backends.monitor import SITE_RESOURCE
from distad.backends.processes import WORKER_ENVIRONMENT
from distad.backends.ssh_worker import SshWorker
from distad.backends.worker_config import (
    INHERITED_CONFIG,
    is_inline,
    remove_secrets,
    select_worker_config,
    select_worker_environment,
)
from distad.errors import InputError
from distad.kernels.parallel import get_thread_count

# Dask opens an HTTP port even with its dashboard off, by default on every interface.
NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
_JOB_CONFIG = "DISTAD_WORKER_CONFIG"
_EXTRAS = {"ssh": "asyncssh", "slurm": "dask_jobqueue"}

# Given the scheduler's address and a name, makes a worker that can be awaited and closed.
Launch = Callable[..., Any]


def import_launcher(launcher: str) -> None:
    try:
        if launcher in _EXTRAS:
            import_module(_EXTRAS[launcher])
    except ImportError as error:
        raise InputError(
            f"the {launcher} launcher needs {_EXTRAS[launcher]}: install distad's {launcher} extra"
        ) from error


def launch_of(cluster: ClusterFile, group: WorkerGroup, security: Security, scratch: str) -> Launch:
    resources = {} if group.site is None else {SITE_RESOURCE + group.site: 1}
    resources |= {NO_ROWS_RESOURCE: 1} if group.no_rows else {}
    if cluster.launcher == "slurm":
        return _build_slurm_job(cluster, group, resources, security)
    options = {**NO_DASHBOARD, **group.options}
    options["resources"] = {**options.get("resources", {}), **resources}
    if security.require_encryption:
        options["protocol"] = "tls"
    if cluster.launcher == "ssh":
        options = default_to_loopback(options) if cluster.is_on_loopback else options
        connection = {key: value for key, value in group.ssh.items() if key != "host"}
        config = select_worker_config(dask.config.merge(dask.config.config, cluster.settings))
        if "tls_worker_cert" in (options.get("security") or {}):  # It has its own identity.
            config["distributed"]["comm"]["tls"].pop("worker", None)
        return partial(
            SshWorker,
            host=group.ssh["host"],
            connect_options=connection,
            python=group.python or sys.executable,
            config=config,
            nanny_options=options,
        )
    count = sum(group.count for group in cluster.groups)
    defaults = {
        "nthreads": max(1, get_thread_count() // count),
        "memory_limit": MEMORY_LIMIT // count,
        "local_directory": scratch,
        "security": security,
        # Failures reach the user as one message; the workers need not print them too.
        "silence_logs": "CRITICAL",
        # A forked worker has the environment of the day its server started.
        "env": {**os.environ, **WORKER_ENVIRONMENT},
    }
    return partial(Nanny, **{**defaults, **default_to_loopback(options)})


def default_to_loopback(options: dict[str, Any]) -> dict[str, Any]:
    return options if "interface" in options else {"host": LOOPBACK, **options}


def _build_slurm_job(
    cluster: ClusterFile, group: WorkerGroup, resources: dict[str, int], security: Security
) -> Launch:
    from dask_jobqueue.slurm import SLURMJob

    def get_option(option: str) -> list[str]:
        return group.options.get(option) or dask.config.get(f"jobqueue.slurm.{option}", None) or []

    arguments = ["--no-dashboard", "--dashboard-address", NO_DASHBOARD["dashboard_address"]]
    if cluster.is_on_loopback:
        arguments += ["--host", LOOPBACK]
    if resources:
        arguments += ["--resources", ",".join(f"{name}=1" for name in resources)]
    tls = security.get_tls_config_for_role("worker")
    identity = {"ca-file": tls["ca_file"], "worker": {"cert": tls["cert"], "key": tls["key"]}}
    config = select_worker_config({"distributed": cluster.settings["distributed"]})
    dask.config.update(config, {"distributed": {"comm": {"tls": identity}}})
    # The script is readable by others, so it has secrets only by reference to the job's
    # environment. The default applies where SLURM is configured not to export that environment.
    inherited = f"${{{_JOB_CONFIG}:-{dask.config.serialize(remove_secrets(config))}}}"
    environment = select_worker_environment() | {_JOB_CONFIG: dask.config.serialize(config)}

    class Job(SLURMJob):
        async def _submit_job(self, script_filename: str) -> str:
            command = [*shlex.split(self.submit_command), script_filename]
            return await self._call(command, env=environment)

    options = {
        "python": group.python and shlex.quote(group.python),
        **group.options,
        "protocol": "tls",
        # dask-jobqueue copies the TLS settings to the worker's command line.
        "security": None if any(map(is_inline, tls.values())) else security,
        "worker_extra_args": [*get_option("worker_extra_args"), *arguments],
        "job_script_prologue": [
            *get_option("job_script_prologue"),
            f"export {INHERITED_CONFIG}={inherited}",
        ],
    }
    return partial(Job, **options)
