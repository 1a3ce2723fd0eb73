"""A kit has no llvmlite, so a test that turns out to compile for the CPU is skipped."""

import pytest


def skip_if_for_the_cpu(report):
    if report.failed and "No module named 'llvmlite'" in report.longreprtext:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, "Skipped: needs llvmlite")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_for_the_cpu((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_for_the_cpu((yield))
