"""Running the stages after training in forks of one process, which has imported their libraries.

In a small study, those imports would take most of the time, and every stage would repeat them.
Here they happen once, while the runs train. Only on Linux is it safe to fork after them.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

_TABLES = ["qsweep.cli", "qsweep.sweep.aggregate", "qsweep.sweep.reports", "pyarrow.dataset"]
_MODULES = {
    "aggregate": _TABLES,
    "fit": [*_TABLES, "qsweep.analysis.groups", "statsmodels.regression.linear_model"],
    "summary": [*_TABLES, "qsweep.analysis.summary"],
}
_DRAWING = [  # for any other rule; in parts, between which a request is seen
    *[*_TABLES, "matplotlib", "matplotlib.axes", "matplotlib.figure", "fontTools.subset"],
    *["qsweep.figures.pdf", "qsweep.figures.catalogue"],
]
_DONE, _FAILED = b"0", b"1"


class Standby:
    """Takes over the shell commands of these rules of Snakemake's."""

    def __init__(self, rules: Iterable[Any]) -> None:
        modules: list[str] = []
        for rule in rules:
            modules += (own := _MODULES.get(rule.name, _DRAWING))
            rule.run_func = self._in_place_of(rule.run_func, rule.shellcmd, own)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        with theirs:
            command = [sys.executable, "-m", __name__, *dict.fromkeys(modules)]
            self._server = subprocess.Popen(
                command, stdin=theirs.fileno(), env=os.environ | threads
            )
        atexit.register(self._close)

    def _close(self) -> None:
        self._server.terminate()  # it may still be importing
        self._server.wait()

    def _ask(self, *request: list[str]) -> bytes:
        """The stage's answer, or none if its process or the server died."""
        ours, theirs = socket.socketpair()
        with ours, contextlib.suppress(OSError):
            with theirs:
                socket.send_fds(self._channel, [json.dumps(request).encode()], [theirs.fileno()])
            return ours.recv(1)
        return b""

    def _in_place_of(self, usual: Any, template: str, modules: list[str]) -> Any:
        from snakemake.utils import format as fill

        def run(*given: Any, **more: Any) -> None:
            _, _, params, wildcards, _, _, log, *_ = given
            command = fill(template, params=params, wildcards=wildcards, log=log)
            words = shlex.split(command)
            answer = self._ask(modules, words[words.index("stage") :])
            if answer == _FAILED:
                raise subprocess.CalledProcessError(1, command)
            if answer != _DONE:
                usual(*given, **more)

        return run


def _run(arguments: list[str], reply: int) -> NoReturn:
    from qsweep.cli import main

    gc.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or requests would wait for a dead server
    try:
        main(arguments, prog_name="qsweep")
    except SystemExit as ending:
        os.write(reply, _FAILED if ending.code else _DONE)
    finally:
        os._exit(0)  # an unforeseen error gives no answer, and recurs with its traceback


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(ahead: list[str]) -> None:
    """Import these while no request waits. A request has a stage's modules and arguments."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, _reap)
    gc.disable()
    channel = socket.socket(fileno=0)
    while True:
        while ahead and not select.select([channel], [], [], 0)[0]:
            importlib.import_module(ahead.pop(0))
        message, replies, *_ = socket.recv_fds(channel, 2**17, 1)
        if not message:
            return
        modules, arguments = json.loads(message)
        for module in modules:
            importlib.import_module(module)
        gc.freeze()
        if os.fork() == 0:
            _run(arguments, *replies)
        os.close(*replies)


if __name__ == "__main__":
    _serve(sys.argv[1:])
