"""The two products of attention on a CPU, for a tile of queries that lie along the vector lanes."""

# Blocks are written as lambdas of their indices, and a lambda's parameters cannot be annotated.
# pyright: reportUnknownLambdaType=false, reportUnknownArgumentType=false

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Element, Expr, KernelBuilder, expr
from tilewright.target import Target


class Products:
    """They read the keys and the values where those lie."""

    def __init__(self, k: KernelBuilder, queries: Buffer) -> None:
        """`queries` is [depth, query]."""
        self.k, self.queries = k, queries

    def score(self, dots: Buffer, key: Element, count: Dim) -> None:
        """Fills `count` rows of `dots`, which is [key, query], from `key(row, d)`."""
        depth, width = self.queries.shape
        self.k.block(
            dots, lambda t, q, d: key(t, d) * self.queries[d, q], shape=(count, width), over=[depth]
        )

    def mix(self, weights: Buffer, value: Element, count: Dim, depth: Dim) -> Buffer:
        """The sums, as [depth, query], of `value(row, d)` times `count` rows of `weights`."""
        shape = depth, weights.shape[1]
        return self.k.compute(
            "mixed", shape, lambda d, q, t: value(t, d) * weights[t, q], over=[count]
        )


class RoundedProducts(Products):
    """They copy each operand to bfloat16, with a dot product's `terms` side by side."""

    def __init__(self, k: KernelBuilder, queries: Buffer, terms: int, lanes: int) -> None:
        super().__init__(k, queries)
        self.terms, self.lanes = terms, lanes
        self.query = self._interleaved("queries", lambda d, q: queries[d, q], queries.shape)

    def _interleaved(
        self, name: str, element: Element, shape: tuple[Dim, ...], count: Dim | None = None
    ) -> Element:
        """A copy of `count` rows of a matrix, filled up with zeros to whole groups and vectors."""
        (most, columns), terms = shape, self.terms
        rows, width = most if count is None else count, columns + -columns % self.lanes
        copy = self.k.alloc(name, "bfloat16", (sym.ceildiv(most, terms), width, terms))

        def source(group: Dim, column: Dim, term: Dim) -> Expr:
            row = group * terms + term
            return expr.guarded(element(row, column), [rows - 1 - row, columns - 1 - column])

        def copied(row: Dim, column: Dim) -> Expr:
            return copy[row // terms, column, row % terms]

        self.k.block(copy, source, shape=(sym.ceildiv(rows, terms), width, terms))
        return copied

    def score(self, dots: Buffer, key: Element, count: Dim) -> None:
        k, (depth, width) = self.k, self.queries.shape
        keys = k.alloc("keys", "bfloat16", (dots.shape[0], depth))
        k.block(keys, key, shape=(count, depth))
        k.block(
            dots, lambda t, q, d: keys[t, d] * self.query(d, q), shape=(count, width), over=[depth]
        )

    def mix(self, weights: Buffer, value: Element, count: Dim, depth: Dim) -> Buffer:
        weight = self._interleaved("shares", lambda t, q: weights[t, q], weights.shape, count)
        rounded = self._interleaved("values", value, (weights.shape[0], depth), count)
        return self.k.compute(
            "mixed",
            (depth, weights.shape[1]),
            lambda d, q, t: rounded(t, d) * weight(t, q),
            over=[sym.ceildiv(count, self.terms) * self.terms],
        )


def products_for(target: Target, k: KernelBuilder, queries: Buffer) -> Products:
    fitting = (x for x in target.dot_products_of("bfloat16") if queries.shape[0] % x.terms == 0)
    if queries.dtype == "float32" and (dot := next(fitting, None)):
        return RoundedProducts(k, queries, dot.terms, target.lanes("float32"))
    return Products(k, queries)
