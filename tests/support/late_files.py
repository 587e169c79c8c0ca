"""A file system on which hosts see each other's files late, as a stand-in in front of sbatch.

Each job runs in a folder of its own. A thread carries files between those and the study's.
"""

import contextlib
import shutil
import threading
import time

from slurm_cluster import stand_in

_SBATCH = """
view=$(mktemp -d {views}/XXXXXX)
for word; do
    shift
    case $word in {study}/*.log) word=$view${{word#{study}}}; mkdir -p "${{word%/*}}";; esac
    set -- "$@" "$word"
done
sed "s|^cd [^&]*|cd $view |" | "$real" "$@"; exit
"""


def _carry(study, views, seconds, stop):
    first_seen, carried = {}, set()

    def send(source, target, pattern):
        for path in source.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                if not path.is_file() or path.suffix == ".tmp":
                    continue
                copy, version = target / path.relative_to(source), path.stat().st_mtime_ns
                age = time.monotonic() - first_seen.setdefault((path, version), time.monotonic())
                outward = source == study
                if outward and (path.suffix == ".log" or copy.exists()):
                    continue
                if age >= seconds and (outward or (path, version) not in carried):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, views.parent / "in-transit").replace(copy)
                    carried.update([(path, version), (copy, version)])

    while not stop.wait(0.5):
        for view in views.iterdir():
            send(view, study, "**/*")
            send(study, view, "results/**/*")


@contextlib.contextmanager
def late_files(study, seconds):
    views, stop = study.parent / "views", threading.Event()
    views.mkdir()
    stand_in(study / "bin", "sbatch", _SBATCH.format(study=study, views=views))
    courier = threading.Thread(target=_carry, args=(study, views, seconds, stop))
    courier.start()
    try:
        yield
    finally:
        stop.set()
        courier.join()
