def inputs_of(name, *earlier):
    """Return the inputs of the rule `name`, which are the output files of the `earlier` rules.

    If the rule is up to date, the files are marked `ancient`, so that their dates cannot rerun it.
    """
    paths = [str(path) for path in LAUNCH.files(*earlier)]
    return paths if name in LAUNCH.stale else ancient(paths)


def outputs_of(name, category=None):
    """Return the output files of the rule `name`.

    PDF, Markdown and CSV files are marked for Snakemake's report, under the heading `category`.
    """
    paths = LAUNCH.files(name)
    for k, path in enumerate(paths):
        if path.suffix in (".pdf", ".md", ".csv"):
            heading = "Tables" if path.suffix == ".md" else category
            paths[k] = report(path, f"../report/{path.stem}.rst", category=heading)
    return paths


def add_handlers():
    """Register qsweep's `onstart` and `onsuccess` handlers, each followed by the user's own.

    Snakemake keeps only the last handler of each kind, so call this after the user's Snakefile has
    been read.
    """

    def both(ours, name):
        users = globals().get(name) or (lambda log: None)
        return lambda log: (ours(), users(log=log))

    workflow.onstart(both(LAUNCH.start, "onstart"))
    workflow.onsuccess(both(LAUNCH.finish, "onsuccess"))


def all_jobs(wildcards):
    """Return the marker files of the training jobs, as the input of the rule `aggregate`.

    The first call also configures Snakemake. With an adaptive search, `checkpoints.search.get`
    interrupts this function at the first round of jobs that has not run. Snakemake runs that
    round, and then calls this function again.
    """
    if LAUNCH.take_charge():
        add_handlers()
    for name in LAUNCH.searching_rounds():
        checkpoints.search.get(launch=name)
    return [*LAUNCH.last_files(), *LAUNCH.users_files]
