"""A test that takes ``server``, ``proxy`` or ``url`` runs against each store in turn."""

import contextlib
import functools
import os
import shutil
import uuid
from unittest import mock

import pytest

from shardstate.storage import store
from tests.stores import servers
from tests.stores.proxy import Proxy


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "server" in metafunc.fixturenames and not any("server" in it.args[0] for it in marks):
        metafunc.parametrize("server", list(servers.SERVERS), indirect=True)


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """``started(name)`` is a server and its proxy, which start when they are first needed."""

    @functools.cache
    def start(name):
        if not os.environ.get("SHARDSTATE_TEST_ALL"):
            pytest.skip("It needs a server. Set SHARDSTATE_TEST_ALL=1 to run it.")
        if not servers.SERVERS[name].is_installed():
            pytest.fail(f"The {name} server or its client is not installed. See docs/storage.md.")
        cleanup.callback(shutil.rmtree, directory := tmp_path_factory.mktemp(name))
        server = servers.SERVERS[name](directory)
        cleanup.callback(server.stop)
        return server, cleanup.enter_context(contextlib.closing(Proxy(server.start())))

    with mock.patch.dict(os.environ, servers.ENVIRONMENT), contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture
def server(request, started):
    return started(request.param)[0]


@pytest.fixture
def proxy(request, server, started):
    proxy = started(request.node.callspec.params["server"])[1]
    proxy.reset()
    return proxy


@pytest.fixture
def url(server):
    return server.url(uuid.uuid4().hex)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_S", 0.001)
