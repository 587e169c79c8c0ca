def inputs_of(name, *earlier):
    """The files of earlier rules. Their dates never start a rule that is up to date."""
    paths = [str(path) for path in LAUNCH.files(*earlier)]
    return paths if name in LAUNCH.stale else ancient(paths)


def outputs_of(name, category=None):
    """A rule's files, with those that have a caption marked for the report."""
    paths = LAUNCH.files(name)
    for k, path in enumerate(paths):
        if path.suffix in (".pdf", ".md", ".csv"):
            paths[k] = report(path, f"../report/{path.stem}.rst", category=category)
    return paths


def add_handlers():
    """Snakemake keeps one handler of each kind, so ours are set last, and call the user's own."""

    def both(ours, name):
        users = globals().get(name) or (lambda log: None)
        return lambda log: (ours(), users(log=log))

    workflow.onstart(both(LAUNCH.start, "onstart"))
    workflow.onsuccess(both(LAUNCH.finish, "onsuccess"))


def all_jobs(wildcards):
    """Snakemake stops this at the first round that has not run, and calls it again afterwards."""
    if LAUNCH.take_charge():
        add_handlers()
    for name in LAUNCH.searching_rounds():
        checkpoints.search.get(launch=name)
    return [*LAUNCH.last_files(), *LAUNCH.users_files]
