"""`tir.func`, which holds its kernel either as operations or as a `Kernel` tree.

Operations are the form that is parsed, and that xDSL's passes and users' passes work on.
Tilewright's own passes work on trees, and to write operations that the next pass would only read
back makes a compile 19-44% slower. So a module can be marked to keep its kernels as trees.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Data, Region
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface

from tilewright.dialects.attributes import PlainOp, parse_arguments, print_arguments, print_body
from tilewright.dialects.tir.convert import read_operations, write_operations
from tilewright.dialects.tir.stmt import Kernel
from tilewright.dialects.tir.verify import verify_kernel, verify_load_order

if TYPE_CHECKING:
    from xdsl.parser import AttrParser, Parser

_KEEPS_TREES = "tir.keeps_trees"


@irdl_attr_definition
class TreeAttr(Data[Kernel]):
    name = "tir.tree"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Kernel:
        parser.raise_error("a tree exists only in memory")

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.name}>")


@irdl_op_definition
class FuncOp(PlainOp):
    """A kernel. The dimensions that it mentions are arguments too, in alphabetical order."""

    name = "tir.func"
    sym_name = prop_def(StringAttr)
    tree = opt_prop_def(TreeAttr)
    """If this is present, it is the kernel, and `body` is empty."""
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator(), SymbolOpInterface())

    def print(self, printer: Printer) -> None:
        body = Region(write_operations(self.tree.data)) if self.tree else self.body
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        print_arguments(printer, body.block)
        print_body(printer, body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        return cls.make(regions=[parser.parse_region(parse_arguments(parser))], sym_name=name)

    def verify_(self) -> None:
        verify_kernel(read_kernel(self))
        verify_load_order(self.body, {}, set())


def read_kernel(func: FuncOp) -> Kernel:
    if func.tree:
        return func.tree.data
    return read_operations(func.sym_name.data, func.body.block.args, func.body.block.ops)


def write_kernel(kernel: Kernel, *, as_tree: bool = False) -> FuncOp:
    if as_tree:
        return FuncOp.make(regions=[Region(Block())], sym_name=kernel.name, tree=kernel)
    return FuncOp.make(regions=[Region(write_operations(kernel))], sym_name=kernel.name)


def keep_trees(module: ModuleOp) -> None:
    """Ask passes to write trees into this module. All that reads it must use `read_kernel`."""
    module.attributes[_KEEPS_TREES] = UnitAttr()


def keeps_trees(module: ModuleOp) -> bool:
    return _KEEPS_TREES in module.attributes
