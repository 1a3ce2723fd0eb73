"""The limits of a launch. The lit tests have the missing binding."""

import pytest

import tilewright as tw

STORE = "%v = tir.load %x[0]\n tir.store %v, %x[1]"


@pytest.mark.parametrize(
    ("launch", "body", "message"),
    [
        ("1 blocks(2048)", STORE, "2048 threads in a block"),
        ("4294967296 blocks(1)", STORE, "4294967296 blocks"),
        (
            "1 blocks(1)",
            "%s = tir.alloc : !tir.buffer<[25345], f32, shared>",
            "101380 bytes of shared",
        ),
        ("1 blocks(1)", "%s = tir.alloc : !tir.buffer<[n], f32, local>", "bytes of local"),
        ("1 blocks(64)", "tir.for %t < 40 threads {\n tir.barrier\n }", "not all 64 of them"),
        ("1 blocks(40)", f"tir.for %w < 1 warps {{ {STORE} }}", "not whole warps"),
        ("1 blocks(1)", f"tir.for %c < 2 blocks(1) {{ {STORE} }}", "inside a launch"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(launch, body, message):
    text = f"tir.func @f(%x: !tir.buffer<[n], f32>) {{ tir.for %b < {launch} {{ {body} }} }}"
    with pytest.raises(tw.Error, match=f"@f cannot run on a GPU: .*{message}"):
        tw.build(text, "cuda -arch=sm_80")


def test_a_launch_is_refused_on_a_cpu():
    text = f"tir.func @f(%x: !tir.buffer<[2], f32>) {{ tir.for %b < 1 blocks(1) {{ {STORE} }} }}"
    with pytest.raises(tw.Error, match="use a cuda target"):
        tw.build(text)
