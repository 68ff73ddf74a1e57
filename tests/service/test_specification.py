"""Schemathesis calls the service with whatever its own specification allows, and forbids."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import positive_data_acceptance

from bst_jax.service.app import create_app
from tests.service.clients import JSON, in_process, write_shop


@pytest.fixture(scope="module")
def specification(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specification")
    with in_process(write_shop(folder / "run"), folder / "state") as service:
        app = create_app(*service, host="testserver")  # It is the name that the client sends.
        yield schemathesis.openapi.from_asgi("/openapi.json", app)


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", ["/rank", "/recommend", "/observe", "/forget", "/reload"])
@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_every_answer_fits_the_specification(specification, path, mode, data):
    case = data.draw(specification[path]["POST"].as_strategy(mode))
    # A body of the right form may still be refused, as for a column that the run does not have.
    case.call_and_validate(headers=JSON, excluded_checks=[positive_data_acceptance])
