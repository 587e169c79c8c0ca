"""Access to the private parts of Snakemake's `workflow` object.

All such access is here, except that which `slurm/executor.py` needs. Snakemake does not promise to
keep these attributes, so pyproject.toml pins it to the minor version that was tested. A missing
attribute raises a clear error, also on assignment, which Python would accept silently.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qsweep._util.private_api_checks import require

_get = functools.partial(require, "snakemake")


def _set(owner: object, path: str, value: object) -> None:
    """Set the attribute at the dotted `path` of a Snakemake object, which must already have it."""
    _get(owner, path)
    parent, _, name = path.rpartition(".")
    setattr(_get(owner, parent), name, value)


class Invocation:
    """A wrapper of Snakemake's `workflow` object, to read and adjust one `snakemake` command.

    While Snakemake is still reading the Snakefile, only `config_files`, `config_overrides`, `cores`
    and `is_main` work.
    """

    def __init__(self, workflow: object) -> None:
        self.workflow = workflow

    def _read(self, path: str) -> Any:
        """Return the workflow's attribute at the dotted `path`. Raise if Snakemake lacks it."""
        return _get(self.workflow, path)

    def config_files(self) -> list[Path]:
        """Return the config files that were given with --configfile."""
        return list(self._read("config_settings.configfiles"))

    def config_overrides(self) -> tuple[dict[str, object], list[str]]:
        """Return the --config options twice: as Snakemake parsed them, and as they were typed."""
        return self._read("config_settings.config"), self._read("config_settings.config_args")

    def cores(self) -> int:
        """Return the number of cores that Snakemake may use, or 1 if none was set."""
        return int(self._read("resource_settings.cores") or 1)

    def is_main(self) -> bool:
        """Return whether this is the main Snakemake process, not one started for a single job."""
        return bool(self._read("is_main_process"))

    def only_describes(self) -> bool:
        """Return whether the command only draws a graph, lists rules or writes a report."""
        return self._read("execution_settings") is None

    def runs_jobs(self) -> bool:
        """Return whether the command really executes jobs, unlike a dry run or a report."""
        return not self.only_describes() and not self._read("dryrun")

    def skips_hooks(self) -> bool:
        """Return whether --no-hooks was given, so that `onstart` and `onsuccess` will not run."""
        return bool(self._read("execution_settings.no_hooks"))

    def latency_wait(self) -> float:
        """Return --latency-wait: the seconds to wait for files that another host has written."""
        return float(self._read("execution_settings.latency_wait"))

    def is_local(self) -> bool:
        """Return whether jobs run on this machine, rather than on a cluster."""
        return bool(self._read("local_exec"))

    def submits_singly_to_slurm(self) -> bool:
        """Return whether jobs go to Slurm one by one, so that qsweep's supervisor can manage them.

        This is false with --no-hooks, job arrays, --immediate-submit, or a resource that names
        another cluster.
        """
        if self._read("executor_plugin") is None or self._read("executor_plugin.name") != "slurm":
            return False
        return not (
            self.skips_hooks()
            or self._read("executor_settings.array_jobs")
            or self._read("remote_execution_settings.immediate_submit")
            or {"cluster", "clusters", "slurm_cluster"} & set(self._resources_of("train"))
        )

    def rerun_only(self, rules: Iterable[str]) -> None:
        """Force these rules to run, and stop Snakemake's own records from forcing any others."""
        self._read("dag.forcerules.update")(map(self._read("get_rule"), rules))
        # qsweep writes its outputs atomically, so none can be incomplete.
        _set(self.workflow, "dag.ignore_incomplete", True)
        _set(self.workflow, "dag_settings.rerun_triggers", frozenset())

    def keep_local(self, rules: Iterable[str]) -> None:
        """Make these rules run on the submitting machine, as the directive `localrules:` would.

        The directive cannot be used, because the Snakefile is read before the executor is known.
        """
        self._read("localrules")(*rules)

    def _resources_of(self, rule: str) -> Any:
        """Return Snakemake's mutable mapping of the named rule's resources."""
        return _get(self._read("get_rule")(rule), "resources")

    def has_resource(self, rule: str, name: str) -> bool:
        """Return whether the rule has a resource of this name."""
        return name in set(self._resources_of(rule))

    def overridden_resources(self, rule: str) -> set[str]:
        """Return the names of the rule's resources that the user has set with --set-resources.

        Snakemake lists `mem_mb` under the name "mem".
        """
        return set(self._read("resource_settings._parsed_overwrite_resources").get(rule, ()))

    def set_resource(self, rule: str, name: str, value: str | Callable[..., int] | None) -> None:
        """Set a rule's resource to a text, to a function that computes it for a job, or to None."""
        self._resources_of(rule)[name] = value

    def share(self, resource: str, total: int) -> None:
        """Cap a resource's `total` over all concurrent jobs, unless --resources already does."""
        if resource not in self._read("global_resources"):
            self._read("register_resource")(resource, total)
