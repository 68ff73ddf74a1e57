"""A pytest plugin that skips the tests which fail because a package is not installed.

Only experiments/hardware.sh loads it, for machines that cannot install anything. In any other run,
a missing package is an error.
"""

import re
from importlib.util import find_spec

import pytest

# These find the package in Python's own error, and in the product's advice to install an extra.
MISSING = re.compile(r"No module named '(\w+)|needs the extra: pip install \"\.\[(onnx)\]")


def skipped_if_a_package_is_missing(report):
    # Lines that start with E hold the errors, and the others quote the tests' code.
    errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
    for match in MISSING.finditer("\n".join(errors)):
        package = match[1] or match[2]
        if report.failed and not find_spec(package):
            report.outcome = "skipped"
            report.longrepr = (report.fspath, None, f"{package} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_a_package_is_missing((yield))
