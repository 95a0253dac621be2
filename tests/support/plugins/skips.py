"""A pytest plugin: with --no-skips, a test fails rather than skip for what CI installs.

A skip for anything else, such as a GPU, starts its reason with `optional:`.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail, not skip, without a package")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


def _failed_if_skipped(report, config):
    if config.getoption("--no-skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("optional:"):
            report.outcome, report.longrepr = "failed", f"{reason}; .ci/run installs it"
    return report
