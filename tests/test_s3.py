"""Against a real S3 server on loopback, directly and through a proxy that misbehaves."""

import collections
import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardstate as ss
from shardstate.formats.own import commit
from shardstate.storage import open_folder, store, upload
from shardstate.storage.remote import RemoteFolder
from shardstate.testing import assert_equal
from tests import files, s3_server
from tests.files import MANIFEST
from tests.peak import peak_growth
from tests.ranks import threads

MIB = 1 << 20
SLOW_DOWN, BROKEN, DENIED = (503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        leave = pytest.fail if os.environ.get("SHARDSTATE_TEST_NEEDS_S3") else pytest.skip
        leave("The S3 tests need SeaweedFS: `weed` is not on PATH. See docs/storage.md.")
    directory = tmp_path_factory.mktemp("weed")
    with mock.patch.dict(os.environ, s3_server.ENVIRONMENT), contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, directory)
        server = s3_server.Server(directory)
        cleanup.callback(server.stop)
        yield server.start()


@pytest.fixture(scope="module")
def shared_proxy(server):
    with contextlib.closing(s3_server.Proxy(server.port)) as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy):
    shared_proxy.reset()
    return shared_proxy


@pytest.fixture
def url():
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "FIRST_PAUSE_S", 0.001)


def via(endpoint, **config):
    return {"storage_options": s3_server.options_for(endpoint.port, **config)}


def large(version=0, mib=9):
    """More than one part."""
    return {"w": torch.arange(mib * MIB // 4, dtype=torch.int32) + version, "step": version}


def first(count, kinds, fault):
    """A hook that gives the first requests of each kind a fault."""
    counts = collections.Counter()

    def hook(request):
        counts[request.kind] += 1
        return fault if request.kind in kinds and counts[request.kind] <= count else None

    return hook


def is_commit(request):
    return (request.kind, request.name) == ("put", MANIFEST)


def assert_holds(server, url, state, blobs=1):
    """The checkpoint is this one, and nothing else is left."""
    assert_equal(ss.load(url, storage_options=server.options), state)
    assert len(server.keys(url)) == 1 + blobs and server.uploads(url) == []


def matrix():
    return torch.arange(1200 * 1500, dtype=torch.int32).view(1200, 1500)


def save_rows(url, options):
    os.environ.update(s3_server.ENVIRONMENT)
    top = 300 * dist.get_rank()
    rows = ss.Piece(matrix()[top : top + 300], (1200, 1500), (top, 0))
    ss.save(url, {"sharded": rows, "replicated": -matrix(), "step": 7}, storage_options=options)


def load_columns(url, options, cooperative):
    os.environ.update(s3_server.ENVIRONMENT)
    left = 500 * dist.get_rank()
    columns = ss.Piece(torch.zeros(1200, 500, dtype=torch.int32), (1200, 1500), (0, left))
    state = {"sharded": columns, "replicated": torch.zeros_like(matrix()), "step": 0}
    ss.load_into(url, state, storage_options=options, cooperative=cooperative)
    assert_equal(columns.local, matrix()[:, left : left + 500])
    assert_equal([state["replicated"], state["step"]], [-matrix(), 7])


def test_save_on_4_ranks_and_load_on_3(ranks, server, proxy, url):
    ranks(4, save_rows, url, server.options)
    ss.verify(url, storage_options=server.options)
    manifest = ss.inspect(url, storage_options=server.options)
    assert manifest.world_size == 4 and len(server.keys(url)) == 5
    for cooperative, times in ((None, 1), (False, 3)):
        proxy.reset()
        ranks(3, load_columns, url, proxy.options, cooperative)
        fetched = sum(request.reply_bytes for request in proxy.seen("get"))
        assert fetched / manifest.nbytes == pytest.approx(times, rel=0.03)


def test_zero_reads_weights_from_a_bucket(server, url):
    ss.save(url, {"model": (model := torch.nn.Linear(2, 3))}, storage_options=server.options)
    assert_equal(ss.zero.weights(url, storage_options=server.options), model.state_dict())


def test_20000_small_leaves_take_few_requests(proxy, url):
    state = {f"leaf{n}": row for n, row in enumerate(torch.rand(20_000, 128))}
    ss.save(url, state, storage_options=proxy.options)
    assert len(proxy.requests) <= 15
    proxy.reset()
    every_other = ss.load(url, select=lambda at: int(at[0][4:]) % 32 < 16, **via(proxy))
    assert len(every_other) == 10_000 and len(proxy.requests) <= 12
    assert torch.equal(*(torch.stack([it[n] for n in every_other]) for it in (every_other, state)))


def test_a_partial_load_fetches_little_more_than_it_needs(server, proxy, url):
    ss.save(url, large(), **via(server))
    like = {"w": ss.Piece(torch.empty(1000, dtype=torch.int32), (9 * MIB // 4,), (MIB + 500,))}
    loaded = ss.load(url, like, select="w", **via(proxy))
    assert_equal(loaded["w"].local, large()["w"][MIB + 500 : MIB + 1500])
    assert sum(request.reply_bytes for request in proxy.seen("get")) < 20_000


def test_parts_and_ranges_are_under_way_together(proxy, url):
    together = threading.Barrier(3, timeout=30)
    met = []
    proxy.reset(lambda request: request.kind == "part" and met.append(together.wait()))
    ss.save(url, large(mib=17), **via(proxy))
    assert sorted(request.nbytes // MIB for request in proxy.seen("part")) == [1, 8, 8]
    assert [request.name for request in proxy.seen("put")][1:] == [MANIFEST]
    assert len(met) == 3
    lock, ranges = threading.Lock(), []

    def hook(request):
        with lock:
            ranges.extend([request] * (request.kind == "get" and "range" in request.headers))
            number = len(ranges)
        # The first range is the trailer.
        if request.kind == "get" and 2 <= number <= 4:
            met.append(together.wait())

    proxy.reset(hook)
    assert_equal(ss.load(url, **via(proxy)), large(mib=17))
    assert len(met) == 6


def test_memory_is_bounded(server, url, monkeypatch):
    monkeypatch.setenv("SHARDSTATE_CONNECTIONS", "2")
    ss.save(url, large(), **via(server))
    state = large(mib=128)
    _, saving = peak_growth(lambda: ss.save(url, state, **via(server)))
    state["w"].zero_()
    _, loading = peak_growth(lambda: ss.load_into(url, state, **via(server)))
    assert saving < 48 * MIB and loading < 48 * MIB
    assert_equal(state, large(mib=128))


@pytest.mark.parametrize("fault", [SLOW_DOWN, BROKEN, "drop", "lose", "cut"], ids=str)
def test_every_kind_of_request_outlasts_passing_faults(server, proxy, url, fault):
    ss.save(url, files.whole(), **via(server))
    kinds = {"list", "head", "get", "put", "begin", "part", "complete", "delete", "delete many"}
    proxy.reset(first(2, kinds | {"list uploads"}, fault))
    ss.save(url, large(1), **via(proxy))
    assert_equal(ss.load(url, **via(proxy)), large(1))
    assert kinds <= {request.kind for request in proxy.requests}
    assert_holds(server, url, large(1))


def test_a_stalled_reply_is_asked_for_again_and_a_slow_one_is_not(server, proxy, url):
    ss.save(url, state := {"w": torch.rand(1000)}, **via(server))
    proxy.reset(lambda _: {1: "stall", 2: 10}.get(len(proxy.seen("get"))))
    assert_equal(ss.load(url, **via(proxy, read_timeout=0.8)), state)
    assert [request.name for request in proxy.seen("get")].count(MANIFEST) == 2


def test_ranks_wait_for_a_slow_reply_that_moves(server, proxy, url):
    ss.save(url, state := {"w": torch.rand(100_000)}, **via(server))
    proxy.reset(lambda it: 30 if it.headers.get("range", "").startswith("bytes=0-") else None)
    for loaded in threads(
        2, lambda group: ss.load(url, group=group, timeout=2, cooperative=False, **via(proxy))
    ):
        assert_equal(loaded, state)


@pytest.mark.parametrize(("fault", "attempts"), [(BROKEN, 3), (DENIED, 1)], ids=str)
@pytest.mark.parametrize("kind", ["begin", "part", "complete"])
def test_a_failed_upload_is_aborted(server, proxy, url, monkeypatch, kind, fault, attempts):
    monkeypatch.setenv("SHARDSTATE_ATTEMPTS", "3")
    ss.save(url, files.whole(), **via(server))

    def is_doomed(request):
        return request.kind == kind and request.nbytes < 8 * MIB

    proxy.reset(lambda request: fault if is_doomed(request) else None)
    with pytest.raises(OSError, match=f"'{url}/.*blob': the store replied {fault[1]}") as caught:
        ss.save(url, large(), **via(proxy))
    assert isinstance(caught.value, ss.Error)
    assert sum(map(is_doomed, proxy.requests)) == attempts
    assert_holds(server, url, files.whole())


def test_an_outage_at_any_request_leaves_one_checkpoint_whole(server, proxy, url, monkeypatch):
    monkeypatch.setenv("SHARDSTATE_ATTEMPTS", "1")
    ss.save(url, files.whole(0), **via(server))
    held, outcomes = 0, set()
    for version in range(1, 30):
        # The server acts on one last request, and is not heard from again.
        def hook(_, last=version):
            count = len(proxy.requests)
            return None if count < last else "lose" if count == last else BROKEN

        proxy.reset(hook)
        try:
            ss.save(url, files.whole(version), **via(proxy))
            raised = False
        except OSError:
            raised = True
        loaded = ss.load(url, **via(server))
        assert loaded["step"] in ((held, version) if raised else (version,))
        assert_equal(loaded, files.whole(held := loaded["step"]))
        outcomes.add((raised, held == version))
        if len(proxy.requests) < version:
            break
    assert outcomes == {(True, False), (True, True), (False, True)}
    assert_holds(server, url, files.whole(version))


def test_one_rank_that_fails_stops_them_all(server, proxy, url):
    ss.save(url, files.whole(), **via(server))
    over, sending = threading.Event(), threading.Event()

    def hook(request):
        if request.kind == "part" and "-00000-" in request.name:
            sending.set()
            over.wait(60)
            return "drop"
        return sending.wait(60) and DENIED if request.kind == "part" else None

    def save(group):
        ss.save(url, ss.PerRank(large(group.rank)), group=group, **via(proxy))

    proxy.reset(hook)
    errors = threads(2, save, return_exceptions=True, timeout=50)
    over.set()
    assert isinstance(errors[0], ss.RankError) and errors[0].ranks == (1,)
    assert all("AccessDenied" in str(error) for error in errors)
    assert_holds(server, url, files.whole())


def test_a_lost_reply_to_the_commit_is_no_failure(server, proxy, url):
    for version in range(2):
        proxy.reset(lambda it: "lose" if is_commit(it) and len(proxy.seen("put")) == 3 else None)
        ss.save(url, files.whole(version), **via(proxy))
        assert sum(map(is_commit, proxy.requests)) == 2
        assert_holds(server, url, files.whole(version))


@pytest.mark.parametrize("is_first_save", [True, False])
def test_a_commit_that_arrives_after_a_later_save_is_void(server, proxy, url, is_first_save):
    if not is_first_save:
        ss.save(url, files.whole(0), **via(server))
    proxy.reset(lambda it: is_commit(it) and ss.save(url, files.whole(2), **via(server)))
    with pytest.raises(OSError, match="Another save has begun"):
        ss.save(url, files.whole(1), **via(proxy))
    assert_holds(server, url, files.whole(2))


def test_a_commit_that_arrives_during_a_later_save_is_whole(server, proxy, url):
    ss.save(url, files.whole(0), **via(server))

    def begin_and_fail(request):
        if is_commit(request):
            with commit.Draft(open_folder(url, server.options), files.engine.Progress()) as draft:
                draft.open()

    proxy.reset(begin_and_fail)
    ss.save(url, files.whole(1), **via(proxy))
    assert_holds(server, url, files.whole(1))


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (412, "PreconditionFailed")], ids=str)
def test_a_store_with_fewer_features_still_works(server, proxy, url, refusal):
    def hook(request):
        if is_commit(request) and {"if-match", "if-none-match"} & set(request.headers):
            return refusal
        return {"delete many": (501, "NotImplemented"), "list uploads": DENIED}.get(request.kind)

    proxy.reset(hook)
    for version in range(2):
        ss.save(url, files.whole(version), **via(proxy))
        assert_holds(server, url, files.whole(version))


@pytest.mark.parametrize("gets", [1, 2, 3], ids=["manifest", "trailer", "payload"])
def test_a_save_during_a_load(server, proxy, url, gets):
    ss.save(url, files.whole(0), **via(server))
    new = {**files.whole(1), "more": "of another size"}

    def hook(request):
        if request.kind == "get" and len(proxy.seen("get")) == gets:
            ss.save(url, new, **via(server))

    proxy.reset(hook)
    if gets > 1:
        with pytest.raises(ss.CorruptError, match=r"replaced the checkpoint .* Try again"):
            ss.load(url, **via(proxy))
    assert_equal(ss.load(url, **via(proxy)), new)


def test_a_file_that_is_replaced_is_not_mixed_with_the_new_one(server, url):
    folder = open_folder(url, server.options)
    folder.put("a b+%2F[é]", b"old bytes")
    assert folder.sizes() == {"a b+%2F[é]": 9}
    file = folder.open("a b+%2F[é]")
    assert file.read(4, 99) == b"bytes"
    folder.put("a b+%2F[é]", b"new bytes")
    with pytest.raises(OSError, match="replaced during this read"):
        file.read(0, 3)


def test_a_listing_of_over_1000_objects(server, proxy, url):
    folder = open_folder(url, proxy.options)
    dead = [f"shardstate-{'0' * 32}-{rank:05d}-0.blob" for rank in range(1010)]
    server.fs.pipe({f"{url}/{name}": b"" for name in [*dead, "z/a"]}, batch_size=8)
    # As a rank that was killed leaves it, and one that is not ours.
    for name in (dead[0], "theirs"):
        open_folder(url, server.options)._store.begin(f"{url[5:]}/{name}", upload.PART_BYTES)
    assert (sorted(folder.sizes()), folder.folders()) == (dead, ["z"])
    proxy.reset()
    ss.save(url, files.whole(), **via(proxy))
    assert len(proxy.seen("delete many")) == 2 and len(proxy.requests) < 25
    assert len(server.keys(url)) == 3
    assert [key.rpartition("/")[2] for key in server.uploads(url)] == ["theirs"]


def test_wrong_keys_and_missing_things(server, url):
    wrong = {"storage_options": server.options | {"secret": "not-the-secret"}}
    for call in (lambda: ss.save(url, {}, **wrong), lambda: ss.load(url, **wrong)):
        with pytest.raises(OSError, match=f"{url}.*Check the permissions") as caught:
            call()
        assert "not-the-secret" not in str(caught.value)
    for missing in (url, "s3://no-such-bucket", "s3://no-such-bucket/run"):
        with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
            ss.load(missing, **via(server))
    with pytest.raises(ss.Error, match="no_such_option"):
        ss.load(url, storage_options=server.options | {"no_such_option": 1})


def test_extra_arguments_reach_every_upload(server, proxy, url):
    extra = {"Metadata": {"owner": "me"}, "ChecksumAlgorithm": "SHA256"}
    ss.save(url, large(), storage_options=proxy.options | {"s3_additional_kwargs": extra})
    assert {it.headers["x-amz-meta-owner"] for it in proxy.seen("put", "begin")} == {"me"}
    assert_holds(server, url, large())


def test_https_sends_bodies_in_another_way(server, url):
    if not server.certificate:
        pytest.skip("Making a certificate needs `openssl`.")
    options = server.options | {"endpoint_url": f"https://{s3_server.LOOPBACK}:{server.https_port}"}
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        ss.save(url, large(), storage_options=options)
    assert "attempt" not in str(caught.value)
    options["client_kwargs"] = options["client_kwargs"] | {"verify": server.certificate}
    ss.save(url, large(), storage_options=options)
    assert_equal(ss.load(url, storage_options=options), large())
    assert_holds(server, url, large())


def test_any_fsspec_store_through_its_own_files(server, url):
    """s3fs stands in for the stores that have no code of their own here."""
    folder = RemoteFolder(store.Store(server.fs, "s3"), url.removeprefix("s3://"))
    for version in range(2):
        ss.save(folder, large(version))
    assert_equal(ss.load(folder), large(1))
    with pytest.raises(KeyError), folder.writing("partial", 0) as file:
        file.append(bytes(17 * MIB))
        raise KeyError
    del file
    gc.collect()
    assert_holds(server, url, large(1))


def test_a_checkpointer_in_a_bucket(server, url):
    frozen = torch.rand(100_000)
    with ss.Checkpointer(url, keep_last=2, deduplicate=True, **via(server)) as run:
        for step in range(1, 5):
            run.save(step, {"frozen": frozen, "trained": torch.full((4,), step)})
    assert server.fs.du(url) < 1.1 * frozen.nbytes
    with ss.Checkpointer(url, **via(server)) as run:
        state = {"frozen": torch.empty(100_000), "trained": torch.full((4,), 0)}
        assert (run.steps(), run.restore(state)) == ([3, 4], 4)
        assert_equal(state, {"frozen": frozen, "trained": torch.full((4,), 4)})
        run.make_self_contained(3)
        run.delete(4)
        assert len(server.keys(f"{url}/shardstate-blobs")) == 0 and run.steps() == [3]
        assert_equal(ss.load(run.path(3), **via(server))["frozen"], frozen)


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_other_formats_in_a_bucket(server, url, format):
    state = {"odd": torch.ones(3, dtype=torch.uint8), "w": large()["w"], "b": torch.rand(5)}
    ss.save(f"{url}/ours", state, **via(server))
    ss.export(f"{url}/ours", f"{url}/theirs", format=format, **via(server))
    loaded = ss.load(f"{url}/theirs", **via(server))
    assert_equal({name: loaded[name] for name in state}, state)


def test_the_exit_waits_for_a_background_upload(server, url):
    script = (
        "import json, sys, torch, shardstate as ss\n"
        "w = torch.arange(9 << 18, dtype=torch.int32)\n"
        "ss.save_async(sys.argv[1], {'w': w, 'step': 0}, storage_options=json.loads(sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, url, json.dumps(server.options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    assert_holds(server, url, large())


def test_a_server_that_stops_taking_bytes(server, url, monkeypatch):
    monkeypatch.setenv("SHARDSTATE_ATTEMPTS", "2")
    folder = open_folder(url, s3_server.options_for(server.port, read_timeout=0.3))
    with server.frozen(), pytest.raises(OSError, match=r"\(attempt 2\)\. Check the endpoint"):
        folder.put("a", bytes(8 * MIB))


def test_the_server_dies_during_a_save(server, url):
    from shardstate.storage import s3

    threads(2, lambda g: ss.save(url, files.part(0, g.rank, 2), group=g, **via(server)))
    send = s3._Multipart.send

    def send_and_kill(self, number, data):
        send(self, number, data)
        server.process.kill()

    def save(group):
        ss.save(url, ss.PerRank(large(group.rank, mib=17)), group=group, **via(server))

    with mock.patch.object(s3._Multipart, "send", send_and_kill):
        errors = threads(2, save, return_exceptions=True)
    server.stop()
    server.start()
    assert all(isinstance(it, ss.Error) and "Check the endpoint" in str(it) for it in errors)
    assert_equal(ss.load(url, **via(server)), files.whole(0))
    assert server.uploads(url)
    ss.save(url, files.whole(1), **via(server))
    assert_holds(server, url, files.whole(1))
