"""Only a caller with the token, or a program on this computer, gets in. No test here listens."""

import asyncio

import httpx
import pytest

from bst_jax import UserError
from bst_jax.service.app import create_app
from bst_jax.service.bodies import MAX_BODY_BYTES
from bst_jax.service.guards import check_access
from bst_jax.service.live import Status
from bst_jax.service.metrics import Metrics
from tests.service.clients import JSON, client_of

POSTS = ("/rank", "/recommend", "/observe", "/forget", "/reload")


class _Untouchable:
    """A live model that tells its status. Any other use of it fails the test."""

    def status(self):
        return Status(**dict.fromkeys(Status.__annotations__, 0) | {"run": "any"})


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "0"])
def test_any_address_but_loopback_needs_a_token(host):
    check_access(host, "secret")
    with pytest.raises(UserError, match="needs a token"):
        check_access(host, None)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_token_but_refuses_an_unusable_one(host):
    check_access(host, None)
    for token in ("", " ", "secret\n", "sécret"):
        with pytest.raises(UserError, match="BST_JAX_TOKEN must"):
            check_access(host, token)


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"Bearer \xe9"]
)
def test_a_wrong_token_opens_nothing(header):
    client = client_of(_Untouchable(), Metrics(), token="secret")
    client.headers = {"Authorization": header}
    answers = [client.post(path, json={}) for path in POSTS]
    answers += [client.get(path) for path in ("/metrics", "/docs", "/openapi.json", "/health/")]
    assert {answer.status_code for answer in answers} == {401}
    assert client.get("/health").json() == {"status": "ok"}


def test_the_token_opens_everything_under_any_name():
    client = client_of(_Untouchable(), Metrics(), token="secret")
    client.headers = {"Authorization": "bearer secret", "Host": "ranker.example"}
    assert "is_learning" in client.get("/health").json()
    assert [client.get(path).status_code for path in ("/metrics", "/docs")] == [200, 200]


def test_a_web_page_can_neither_write_nor_read():
    client = client_of(_Untouchable(), Metrics())
    # A browser sends these types to any site, without asking it first.
    simple_types = ("text/plain; application/json", "application/x-www-form-urlencoded")
    for headers in ({}, *({"Content-Type": media_type} for media_type in simple_types)):
        answers = [client.post(path, content="{}", headers=headers) for path in POSTS]
        assert {answer.status_code for answer in answers} == {415}
    assert client.post("/health").status_code == 405
    asking = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in client.options("/forget", headers=asking).headers

    for host, status in {
        "page.example": 400,
        "localhost.example": 400,
        "localhost:80": 200,
    }.items():
        assert client.get("/health", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(("headers", "chunks_read"), [({}, 5), ({"Content-Length": "9000000"}, 0)])
def test_a_large_body_is_refused_before_its_end(headers, chunks_read):
    sent = []

    async def chunks():
        for _ in range(9):
            sent.append(MAX_BODY_BYTES // 4)
            yield b" " * sent[-1]

    async def post():
        transport = httpx.ASGITransport(create_app(_Untouchable(), Metrics()))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.post("/observe", content=chunks(), headers=JSON | headers)

    answer = asyncio.run(post())
    assert answer.status_code == 413
    assert "4,000,000 bytes" in answer.json()["detail"]
    assert len(sent) == chunks_read
