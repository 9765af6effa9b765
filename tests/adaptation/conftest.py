import pytest

from labkit import Engine


@pytest.fixture
def scripted(server):
    """An engine whose replies are `respond(system message, last message)`."""

    def make(respond, **settings):
        server.respond = lambda body: respond(body["messages"][0]["content"], body["messages"][-1]["content"])
        return Engine("scripted", base_url=server.url, cache=False, retries=0, **settings)

    return make
