import ctypes
import mmap

import numpy as np
import pytest

from tests.runtime.native.probes import artifact, in_fresh_process
from tilewright.runtime.cpu.jit import link


def link_among_distant_holes(jit):
    """Sections that went into separate holes would be too far apart for 32-bit offsets."""
    code, apart = artifact().support, 3 << 30
    reserved = mmap.mmap(-1, 40 * apart, flags=mmap.MAP_PRIVATE, prot=0)
    start, libc = np.frombuffer(reserved, np.uint8).ctypes.data, ctypes.CDLL(None)
    for n in range(1, 40):
        libc.munmap(ctypes.c_void_p(start + n * apart), mmap.PAGESIZE * (1 + n % 8))
    libraries = [link(code, jit) for _ in range(100)]
    assert len({library("tw_pool") for library in libraries}) == 100
    libc._exit(0)  # Closing `reserved` would unmap what is now in its holes.


@pytest.mark.parametrize("jit", ["orcjit", "mcjit"])
def test_code_links_in_a_fragmented_address_space(jit):
    in_fresh_process(link_among_distant_holes, jit)
