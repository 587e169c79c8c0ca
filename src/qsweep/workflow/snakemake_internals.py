"""All that qsweep reads or sets in Snakemake's `workflow` object, outside `cluster`.

Snakemake promises none of it, so pyproject.toml holds it to the minor version that was tested.
Python would let us set an attribute that a later version no longer reads; here that is an error.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qsweep._util.private_names import require

_get = functools.partial(require, "snakemake")


def _set(owner: object, path: str, value: object) -> None:
    _get(owner, path)
    parent, _, name = path.rpartition(".")
    setattr(_get(owner, parent), name, value)


class Invocation:
    """One `snakemake` command. While it reads the Snakefile, only the first four calls work."""

    def __init__(self, workflow: object) -> None:
        self.workflow = workflow

    def _read(self, path: str) -> Any:
        return _get(self.workflow, path)

    def config_files(self) -> list[Path]:
        return list(self._read("config_settings.configfiles"))

    def config_overrides(self) -> tuple[dict[str, object], list[str]]:
        """Those of --config, as Snakemake read them and as they were typed."""
        return self._read("config_settings.config"), self._read("config_settings.config_args")

    def cores(self) -> int:
        return int(self._read("resource_settings.cores") or 1)

    def is_main(self) -> bool:
        """Rather than one that another Snakemake has started for a single job."""
        return bool(self._read("is_main_process"))

    def only_describes(self) -> bool:
        """Whether it draws a graph, lists rules or writes a report."""
        return self._read("execution_settings") is None

    def runs_jobs(self) -> bool:
        return not self.only_describes() and not self._read("dryrun")

    def skips_hooks(self) -> bool:
        return bool(self._read("execution_settings.no_hooks"))

    def latency_wait(self) -> float:
        return float(self._read("execution_settings.latency_wait"))

    def is_local(self) -> bool:
        return bool(self._read("local_exec"))

    def submits_singly_to_slurm(self) -> bool:
        """With hooks, and not as job arrays, to another cluster or by --immediate-submit."""
        if self._read("executor_plugin") is None or self._read("executor_plugin.name") != "slurm":
            return False
        return not (
            self.skips_hooks()
            or self._read("executor_settings.array_jobs")
            or self._read("remote_execution_settings.immediate_submit")
            or {"cluster", "clusters", "slurm_cluster"} & set(self._resources_of("train"))
        )

    def rerun_only(self, rules: Iterable[str]) -> None:
        """Force these rules, and let none of Snakemake's own records force another."""
        self._read("dag.forcerules.update")(map(self._read("get_rule"), rules))
        _set(self.workflow, "dag.ignore_incomplete", True)  # outputs are whole or absent
        _set(self.workflow, "dag_settings.rerun_triggers", frozenset())

    def keep_local(self, rules: Iterable[str]) -> None:
        """As `localrules:` does, which stands in the Snakefile, before the executor is known."""
        self._read("localrules")(*rules)

    def _resources_of(self, rule: str) -> Any:
        return _get(self._read("get_rule")(rule), "resources")

    def has_resource(self, rule: str, name: str) -> bool:
        return name in set(self._resources_of(rule))

    def overridden_resources(self, rule: str) -> set[str]:
        """Those that --set-resources names. Snakemake calls mem_mb "mem"."""
        return set(self._read("resource_settings._parsed_overwrite_resources").get(rule, ()))

    def set_resource(self, rule: str, name: str, value: str | Callable[..., int] | None) -> None:
        self._resources_of(rule)[name] = value

    def share(self, resource: str, total: int) -> None:
        """Set the total for jobs that run at once, unless --resources has."""
        if resource not in self._read("global_resources"):
            self._read("register_resource")(resource, total)
