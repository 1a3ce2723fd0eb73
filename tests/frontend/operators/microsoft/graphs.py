"""Graphs whose nodes are in the com.microsoft domain, unless they name another."""

import numpy as np

from tests.frontend.graphs import Graph


class Microsoft(Graph):
    def __call__(self, op, *operands, domain="com.microsoft", **attributes):
        return super().__call__(op, *operands, domain=domain, **attributes)


def i32(*values):
    return np.array(values, np.int32)
