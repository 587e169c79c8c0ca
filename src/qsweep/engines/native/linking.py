"""Compiling a helper no further than its callers need.

numba optimises each function together with all that it calls, and emits machine code for the lot,
so a leaf is compiled again at every level above it. Helpers are never called from Python. Here they
are only linked, and their entry point is optimised once, which halves the wait.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unemitted(JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no code to give an environment

    def _optimize_functions(self, _: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _: str) -> int:
        self._ensure_finalized()
        return 0


class LinkOnly(Compiler):
    def define_pipelines(self) -> Any:
        self.state.library = _Unemitted(self.state.targetctx.codegen(), "helper")
        return super().define_pipelines()
