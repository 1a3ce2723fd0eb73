"""Links an object file into this process with one of LLVM's JITs. Nothing is compiled here."""

# llvmlite has no annotations.
# pyright: reportUnknownArgumentType=false, reportUnknownMemberType=false
# pyright: reportUnknownVariableType=false

from collections.abc import Callable

import llvmlite.binding as llvm

from tilewright.errors import Error


class _Orc:
    """Each object gets its own JIT, since a shared one would leak memory for each library."""

    def __init__(self, code: bytes) -> None:
        # JITLink keeps an object's sections together, as its 32-bit offsets need.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        self._trackers = {"": builder.link(self._jit, "object")}

    def __call__(self, symbol: str) -> int:
        if symbol not in self._trackers:
            try:
                self._trackers[symbol] = self._jit.lookup("object", symbol)
            except RuntimeError as error:
                raise Error(f"cannot link '{symbol}' ({error}); compile the model again") from None
        return self._trackers[symbol][symbol]


class _McJit:
    def __init__(self, code: bytes) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        # llvmlite's memory manager keeps the sections together. LLVM's may put them far apart.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        self._code = code  # The engine keeps reading these bytes, and does not copy them.
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def __call__(self, symbol: str) -> int:
        if address := self._engine.get_function_address(symbol):
            return address
        raise Error(f"cannot link '{symbol}' (it is not defined); compile the model again")


_JITS = {"orcjit": _Orc, "mcjit": _McJit}


def link(code: bytes, jit: str) -> Callable[[str], int]:
    """A function from a symbol to its address. The code is unloaded when that is dropped."""
    if jit not in _JITS:
        raise Error(f"there is no JIT named '{jit}'; use -jit=orcjit or -jit=mcjit")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return _JITS[jit](code)
