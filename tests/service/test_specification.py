"""Schemathesis calls the service with whatever its own specification allows, and forbids."""

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.specs.openapi.checks import positive_data_acceptance

from bst_jax.service.app import create_app
from tests.service.clients import JSON, in_process, write_shop


@pytest.fixture(scope="module")
def specification(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specification")
    with in_process(write_shop(folder / "run"), folder / "state") as service:
        yield schemathesis.openapi.from_asgi("/openapi.json", create_app(*service))


operations = schemathesis.pytest.from_fixture("specification")


@operations.parametrize()
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
def test_every_answer_fits_the_specification(case):
    # A body of the right form may still be refused, as for a column that the run does not have.
    case.call_and_validate(headers=JSON, excluded_checks=[positive_data_acceptance])
