"""Symbolic integers, for dimensions and for index arithmetic."""

from tilewright.dialects.symbolic.estimates import OPEN_SIZE, assuming, estimate, smallest
from tilewright.dialects.symbolic.indexing import (
    flatten,
    matching_axes,
    reindex,
    strides,
    unflatten,
)
from tilewright.dialects.symbolic.polynomial import (
    Atom,
    Dim,
    Monomial,
    Sym,
    atoms,
    ceildiv,
    constant_term,
    even_step,
    exact_quotient,
    from_terms,
    length,
    name_of,
    product,
    quoted,
    refold,
    sides,
    stride,
    terms_of,
    total,
    var,
    variables,
)
from tilewright.dialects.symbolic.ranges import (
    NO_RANGES,
    Ranges,
    at_least,
    bounds,
    clamp,
    equal,
    floordiv,
    maximum,
    minimum,
    negative,
    nonnegative,
    select,
    substitute,
)
from tilewright.dialects.symbolic.syntax import (
    dims_text,
    parse_dim,
    parse_dims,
    parse_loop_variable,
    parse_optional_text,
    parse_text,
)

__all__ = [
    "NO_RANGES", "OPEN_SIZE", "Atom", "Dim", "Monomial", "Ranges", "Sym", "assuming", "at_least",
    "atoms", "bounds", "ceildiv", "clamp", "constant_term", "dims_text", "equal", "estimate",
    "even_step", "exact_quotient", "flatten", "floordiv", "from_terms", "length", "matching_axes",
    "maximum", "minimum", "name_of", "negative", "nonnegative", "parse_dim", "parse_dims",
    "parse_loop_variable", "parse_optional_text", "parse_text", "product", "quoted", "refold",
    "reindex", "select", "sides", "smallest", "stride", "strides", "substitute", "terms_of",
    "total", "unflatten", "var", "variables",
]  # fmt: skip
