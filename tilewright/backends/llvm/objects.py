"""Joins object files into one, as `ld -r` would, so that parts can be compiled side by side.

The files are 64-bit little-endian ELF. Every section is kept as it is, under a new number. So only
the tables change: there is one table of symbols, in which a symbol that one part uses and another
defines is a single entry.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

_HEADER = struct.Struct("<40sQ12sHH")  # Of its fields, the sections' offset, count and names.
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol, addend
_SYMTAB, _STRTAB, _RELA = 2, 3, 4  # Types of section.
_FILE = 4  # The type of the symbol that names the source file.
_RESERVED = 0xFF00  # Section numbers from here on have special meanings.
_SYMBOLS_AT, _NAMES_AT = 1, 2  # The numbers of the joined file's own two tables.


@dataclass
class _Section:
    name: int
    kind: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


@dataclass(eq=False)
class _Symbol:
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_local(self) -> bool:
        return self.info >> 4 == 0


class _Joined:
    def __init__(self, renamed: Callable[[str], str]) -> None:
        self.renamed = renamed
        self.names = bytearray(b"\0.symtab\0.strtab\0")
        self.sections = [
            (_Section(0, 0, alignment=0), b""),
            (_Section(1, _SYMTAB, link=_NAMES_AT, alignment=8, entry_size=_SYMBOL.size), b""),
            (_Section(9, _STRTAB), b""),
        ]
        self.locals = [_Symbol(0, 0, 0, 0, 0, 0)]
        self.globals: dict[str, _Symbol] = {}
        self.symbols_of: dict[int, list[_Symbol]] = {}
        """For each section of relocations, the symbols that its entries count among."""

    def add(self, file: bytes) -> None:
        _, start, _, count, names_at = _HEADER.unpack_from(file)
        table = file[start : start + count * _SECTION.size]
        sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
        contents = [file[x.offset : x.offset + x.size] for x in sections]
        # LLVM writes one table for the names of both sections and symbols.
        shift = len(self.names)
        self.names += contents[names_at]
        kept = [n for n, x in enumerate(sections) if x.kind not in (0, _SYMTAB, _STRTAB)]
        numbers = {old: new for new, old in enumerate(kept, len(self.sections))}
        table = next(data for x, data in zip(sections, contents) if x.kind == _SYMTAB)
        symbols = [
            self._entered(_Symbol(name + shift, info, other, numbers.get(at) or at, *rest))
            for name, info, other, at, *rest in _SYMBOL.iter_unpack(table)
        ]
        for old, new in numbers.items():
            section = replace(sections[old], name=sections[old].name + shift)
            if section.kind == _RELA:
                section.link, section.info = _SYMBOLS_AT, numbers[section.info]
                self.symbols_of[new] = symbols
            self.sections.append((section, contents[old]))

    def _entered(self, symbol: _Symbol) -> _Symbol:
        """The joined file's entry for a symbol."""
        old = self.names[symbol.name : self.names.index(0, symbol.name)].decode()
        if (name := self.renamed(old)) != old:
            symbol.name = len(self.names)
            self.names += f"{name}\0".encode()
        if symbol.is_local:
            if not symbol.section or symbol.info == _FILE:
                return self.locals[0]
            self.locals.append(symbol)
            return symbol
        entry = self.globals.setdefault(name, symbol)
        if symbol.section:
            vars(entry).update(vars(symbol))
        return entry

    def write(self, header: bytes) -> bytes:
        assert len(self.sections) < _RESERVED
        numbers = {x: n for n, x in enumerate([*self.locals, *self.globals.values()])}
        tables = {
            _SYMBOLS_AT: b"".join(_SYMBOL.pack(*vars(x).values()) for x in numbers),
            _NAMES_AT: bytes(self.names),
        }
        for n, symbols in self.symbols_of.items():
            tables[n] = b"".join(
                _RELOCATION.pack(offset, kind, numbers[symbols[symbol]], addend)
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self.sections[n][1])
            )
        self.sections[_SYMBOLS_AT][0].info = len(self.locals)
        file = bytearray(_HEADER.size)
        for n, (section, data) in enumerate(self.sections[1:], 1):
            file += bytes(-len(file) % max(section.alignment, 1))
            section.offset, section.size = len(file), len(data := tables.get(n, data))
            file += data
        file += bytes(-len(file) % 8)
        first, _, middle, _, _ = _HEADER.unpack_from(header)
        _HEADER.pack_into(file, 0, first, len(file), middle, len(self.sections), _NAMES_AT)
        return bytes(file) + b"".join(_SECTION.pack(*astuple(x)) for x, _ in self.sections)


def join(files: Sequence[bytes], renamed: Callable[[str], str] = str) -> bytes:
    """`renamed` gives each symbol's name in the joined file."""
    joined = _Joined(renamed)
    for file in files:
        joined.add(file)
    return joined.write(files[0])
