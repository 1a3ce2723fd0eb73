"""The page, in a real browser."""

import re

import pytest

import tilewright as tw
from tests.conftest import require_module, require_tool
from tests.models import make_model, node, normal
from tilewright.dialects.relax.kernels import stem
from tilewright.tools.profiling.listings import kernel_listings
from tilewright.tools.profiling.page import html_page
from tilewright.tools.profiling.profile import summarize
from tilewright.tools.profiling.roofline import Roofline

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=document.title=1><!-- $data &amp; 層"
MODEL = make_model(
    [
        node("MatMul", "x w", "wide", name=MARKUP),
        node("Softmax", "wide", "scores"),
        node("MatMul", "scores v", "y"),
    ],
    {"x": (MARKUP, 64)},
    {"w": normal(64, 256), "v": normal(256, 16)},
)
ROOFLINE = Roofline({"float32": 1e11}, ((1 << 16, 2e11), (1 << 28, 2e10)))
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = require_tool("chromium")
    require_module("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the model's page, which must log no error and ask for nothing but itself."""
    page, path = browser.new_page(), tmp_path / "profile.html"
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(roofline):
        seen = {}
        lib = tw.compile(MODEL, opt_level=0, after_pass=seen.__setitem__)
        profile = summarize(lib["time_kernels"]({"x": normal(96, 64)}, 0), roofline)
        listings = kernel_listings(lib.artifact, seen["import"])
        path.write_text(html_page(profile, MARKUP, "llvm", listings), encoding="utf-8")
        page.goto(path.as_uri())
        return page, profile

    yield open_page
    page.close()
    assert (problems, requests) == ([], [path.as_uri()])


def test_names_stay_text_and_each_kernel_has_its_code(show):
    page, profile = show(ROOFLINE)
    assert page.inner_text("h1") == MARKUP
    assert page.title() == f"{MARKUP}: profile"
    for position, kernel in enumerate(profile.kernels):
        page.locator("tbody tr").nth(position).click()
        assert page.locator("#kernel li").all_text_contents() == list(kernel.nodes)
        scheduled, assembly, llvm = page.locator("#kernel pre").all_text_contents()
        assert scheduled.startswith(f"tir.func @{kernel.name}(")
        assert assembly.partition(":")[0].endswith(f"_{stem(kernel.name)}")
        functions = re.findall(r"^define .* @tw_kernel_[\d.]+_(\w+)\(", llvm, re.MULTILINE)
        assert set(functions) == {stem(kernel.name)}  # There is one for each parallel loop.
        assert page.locator("#roofline .chosen title").text_content().startswith(f"{kernel.name}:")
        assert page.locator("img").count() == 0
    assert any(MARKUP in name for kernel in profile.kernels for name in kernel.nodes)


def test_sorting_and_plots(show):
    page, profile = show(ROOFLINE)
    names = page.locator("tbody td:first-child")
    assert names.all_text_contents() == [x.name for x in profile.kernels]
    rising = [x.name for x in sorted(profile.kernels, key=lambda x: x.operations_per_second)]
    for want in (rising[::-1], rising):
        page.get_by_role("button", name="GFLOP/s").click()
        assert names.all_text_contents() == want

    heights = [float(x.get_attribute("cy")) for x in page.locator("#roofline circle").all()]
    assert [x.name for _, x in sorted(zip(heights, profile.kernels))] == rising[::-1]
    boxes = page.locator("#arena rect")
    assert boxes.count() == len(profile.arena) > 0
    boxes.last.dispatch_event("click")
    assert page.inner_text("#kernel h2") == profile.calls[profile.arena[-1].first].name


def test_without_a_roofline(show):
    page, _ = show(None)
    assert page.inner_text("#roofline-note") == "The roofline was not measured."
    assert page.locator("tbody tr").count() == 3
