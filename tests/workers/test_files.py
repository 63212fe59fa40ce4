"""Stored files: kept while anything needs them, counted against the quota, and removed afterwards."""

import hashlib
import io
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ByteSize

from tests.workers.orders import claim, finish, submit
from workers.archive import names_in
from workers.errors import StorageFull, Unavailable, UnknownFile
from workers.housekeeping import apply_retention
from workers.store import measure


def digest(content):
    return hashlib.sha256(content).hexdigest()


def upload(service, content, tenant="tenant"):
    service.files(tenant).add({measure(file := io.BytesIO(content)): file}, is_upload=True)


@pytest.fixture
def stored(tmp_path):
    return lambda: sorted((tmp_path / "files" / name).read_bytes() for name in names_in(tmp_path / "files"))


@pytest.fixture
def hasty(open_service):
    """Nothing that it touches is kept for a while."""
    return open_service(keep_files_seconds=-1)


def test_a_file_is_stored_and_counted_once(service, stored):
    contents = [random.Random(0).randbytes(size) for size in (0, 100, 12 << 20)]
    for content in contents * 2:
        upload(service, content)
        assert service.files("tenant").read(digest(content)) == content
    assert stored() == sorted(contents)
    assert service.files("tenant").ledger.stored_bytes() == 100 + (12 << 20)


def test_a_file_goes_with_the_last_job_that_uses_it(hasty, stored):
    one, other = (submit(hasty, b"model", spec={"name": name}) for name in "ab")
    submit(hasty, b"model", tenant="stranger")
    finish(hasty, claim(hasty))
    upload(hasty, b"never used")
    for job, left in (None, [b"library", b"model", b"model"]), (one, [b"model", b"model"]), (other, [b"model"]):
        if job:
            hasty.jobs("tenant").delete(job.id)
        apply_retention(hasty)
        assert stored() == left
    assert hasty.files("tenant").ledger.stored_bytes() == 0
    with pytest.raises(UnknownFile):
        submit(hasty, digest(b"model"))


def test_a_file_that_was_asked_for_stays_for_its_job(service, hasty):
    upload(hasty, b"model")
    assert service.files("tenant").find([digest(b"model")])
    apply_retention(service)
    assert submit(service, digest(b"model")).status == "queued"


def stall(monkeypatch, store, method, meanwhile):
    """The next call of the method reaches the store only after all that happens `meanwhile`."""

    def stalled(*arguments):
        monkeypatch.undo()
        meanwhile()
        return getattr(store, method)(*arguments)

    monkeypatch.setattr(store, method, stalled)


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_stalled_remover_leaves_a_file_that_was_uploaded_again(service, hasty, stored, monkeypatch, is_overtaken):
    def meanwhile():
        if is_overtaken:
            service.files("tenant").collect()
        assert not service.files("tenant").find([digest(b"model")])
        submit(service, b"model")

    upload(hasty, b"model")
    stall(monkeypatch, hasty.store, "remove", meanwhile)
    hasty.files("tenant").collect()
    assert stored() == [b"model"] == [service.files("tenant").read(digest(b"model"))]
    assert service.files("tenant").ledger.stored_bytes() == len(b"model")


def test_a_stalled_writer_leaves_no_file_and_makes_no_job_without_one(service, hasty, stored, monkeypatch):
    def meanwhile():
        service.files("tenant").collect()
        service.files("tenant").ledger.hold([measure(io.BytesIO(b"model"))], None)  # This uploader dies here.

    stall(monkeypatch, hasty.store, "put", meanwhile)
    with pytest.raises(Unavailable, match="KILN_KEEP_FILES_SECONDS"):
        submit(hasty, b"model")
    assert (stored(), claim(service)) == ([], None)


def test_a_removal_that_fails_holds_up_no_upload_and_is_made_up_for(service, hasty, stored, monkeypatch):
    def fail():
        raise OSError("The store is down.")

    upload(hasty, b"model")
    stall(monkeypatch, hasty.store, "remove", fail)
    with pytest.raises(OSError, match="is down"):
        apply_retention(hasty)
    upload(service, b"model")
    assert (stored(), service.files("tenant").ledger.stored_bytes()) == ([b"model"] * 2, 10)
    apply_retention(service)
    assert (stored(), service.files("tenant").ledger.stored_bytes()) == ([b"model"], 5)


def test_no_race_with_retention_takes_a_file_from_a_job(open_service):
    service = open_service(max_stored_bytes=ByteSize(1 << 20))
    files, done = service.files("tenant"), threading.Event()

    def collect():
        while not done.wait(0.02):
            files.collect(is_short=True)

    with ThreadPoolExecutor() as pool:
        collector = pool.submit(collect)
        try:
            for _ in range(15):
                job = submit(service, b"model")
                assert files.read(digest(b"model")) == b"model"
                service.jobs("tenant").delete(job.id)
        finally:
            done.set()
        collector.result()


def test_the_quota_makes_room_only_of_deleted_jobs(open_service, stored):
    service = open_service(max_stored_bytes=ByteSize(10))
    job = submit(service, b"aaaa")
    upload(service, b"bbbb")
    upload(service, b"aaaaaaaaaa", "stranger")
    with pytest.raises(StorageFull, match="KILN_MAX_STORED_BYTES"):
        upload(service, b"cccc")
    service.jobs("tenant").delete(job.id)
    upload(service, b"cccc")
    assert stored() == [b"aaaaaaaaaa", b"bbbb", b"cccc"]


def test_a_deleted_jobs_files_go_early_only_for_a_compile_that_needs_their_disk(service, stored, monkeypatch):
    disk = shutil.disk_usage("/")._replace(total=1 << 40, free=(1 << 30) + 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    service.jobs("stranger").delete(submit(service, b"deleted", tenant="stranger").id)
    upload(service, b"awaited")
    submit(service, b"tiny")
    apply_retention(service)
    assert stored() == [b"awaited", b"deleted", b"tiny"]
    submit(service, b"larger")
    assert stored() == [b"awaited", b"larger", b"tiny"]


def test_a_result_may_pass_the_quota_but_no_job_may_follow(open_service):
    service = open_service(max_stored_bytes=ByteSize(10))
    job = submit(service, b"model", key="key")
    assert finish(service, claim(service), b"a large library")
    with pytest.raises(StorageFull):
        submit(service, digest(b"model"), spec={"name": "other"})
    assert submit(service, digest(b"model"), key="key").id == job.id


def test_a_damaged_file_is_never_compiled_and_can_be_sent_again(service, open_service, stored, tmp_path, monkeypatch):
    """Two workers find the damage, and the slower one does so only after the file has been sent again."""
    files, slower = service.files("tenant"), open_service().files("tenant")
    submit(service, b"model")
    next((tmp_path / "files").rglob(f"{digest(b'model')}*")).write_bytes(b"modem")

    def stream_slowly(*arguments):
        yield from service.store.stream(*arguments)
        with pytest.raises(OSError, match="does not match"):
            files.copy_to(digest(b"model"), tmp_path / "copy")
        assert not files.find([digest(b"model")])
        upload(service, b"model")

    monkeypatch.setattr(slower.store, "stream", stream_slowly)
    with pytest.raises(OSError, match="does not match"):
        slower.copy_to(digest(b"model"), tmp_path / "slow copy")
    apply_retention(service)
    assert (stored(), files.read(digest(b"model")), files.ledger.stored_bytes()) == ([b"model"], b"model", 5)


def test_a_file_that_the_store_has_lost_can_be_sent_again(service, tmp_path):
    submit(service, b"model")
    next((tmp_path / "files").rglob(f"{digest(b'model')}*")).unlink()
    assert not service.files("tenant").find([digest(b"model")])
    upload(service, b"model")
    assert service.files("tenant").read(digest(b"model")) == b"model"
