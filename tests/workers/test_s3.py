"""Files in a real S3 server, behind a relay that changes or breaks off its answers."""

import io
import os
import random
import re
from contextlib import ExitStack
from datetime import timedelta
from unittest.mock import patch

import pytest

from tests.service.relay import relaying
from workers import multipart, store
from workers.housekeeping import abort_abandoned_uploads
from workers.records.tables import now
from workers.store import FAULTS, measure

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

LARGE = random.Random(0).randbytes(12 << 20)


@pytest.fixture
def open_files(s3, open_service):
    """Gives a tenant's files. All calls reach the same ones, each through a relay of its own."""
    settings = s3.settings()

    def open_files(alter=iter, **variables):
        relay = {"AWS_ENDPOINT": f"http://127.0.0.1:{stack.enter_context(relaying(s3.port, alter))}"}
        with patch.dict(os.environ, settings | relay | {"no_proxy": "127.0.0.1"} | variables):
            return open_service(files_url=settings["KILN_FILES_URL"]).files("tenant")

    with ExitStack() as stack:
        yield open_files


def upload(files, content):
    files.add({(blob := measure(file := io.BytesIO(content))): file}, is_upload=True)
    return blob.sha256


def without_list_bucket(chunks):
    """SeaweedFS says 404 whatever the permissions are. AWS says it only to those who may list the bucket."""
    return (chunk.replace(b"HTTP/1.1 404 Not Found", b"HTTP/1.1 403 Forbidden") for chunk in chunks)


def breaking_after(size):
    def alter(chunks):
        room = size
        for chunk in chunks:
            yield chunk[:room]
            if (room := room - len(chunk)) <= 0:
                return

    return alter


def test_credentials_need_not_list_the_bucket(open_files):
    files = open_files(without_list_bucket)
    sha256 = upload(files, b"model")
    files.store.remove(files.ledger.key_of(sha256))
    assert not files.find([sha256])
    with pytest.raises(FileNotFoundError):
        files.read(sha256)
    assert files.read(upload(files, b"model")) == b"model"


def test_wrong_credentials_are_not_taken_for_a_missing_file(open_files):
    sha256 = upload(open_files(), b"model")
    with pytest.raises(FAULTS, match="403") as fault:
        open_files(AWS_SECRET_ACCESS_KEY="wrong").find([sha256])
    assert not isinstance(fault.value, FileNotFoundError)


def test_a_download_is_resumed_however_late_it_breaks_while_it_makes_progress(open_files, monkeypatch):
    sha256 = upload(open_files(), LARGE)
    monkeypatch.setattr(store, "_RETRY_TIME", timedelta())  # To obstore, every break now comes too late.
    files = open_files(breaking_after(3 << 19))
    assert files.read(sha256) == LARGE
    assert b"".join(files.stream(sha256, range(5, 7 << 20))) == LARGE[5 : 7 << 20]
    with pytest.raises(OSError, match="breaks off at byte 0"):
        open_files(breaking_after(2000)).read(sha256)


def test_the_parts_of_an_upload_grow_so_that_there_are_never_too_many(open_files, monkeypatch):
    def counting(chunks):
        for chunk in chunks:
            parts.extend(re.findall(rb'(?i)etag: "\w+-(\d+)"', chunk))  # S3 ends an ETag with the number of parts.
            yield chunk

    monkeypatch.setattr(store, "_MOST_PARTS", 2)
    files, parts = open_files(counting), []
    assert files.read(upload(files, LARGE)) == LARGE
    assert set(parts) == {b"2"}


def test_the_parts_that_a_killed_writer_left_are_removed_once_no_write_can_be_going_on(s3, open_service, monkeypatch):
    for name, value in (s3.settings() | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    service = open_service(files_url=os.environ["KILN_FILES_URL"], keep_files_seconds=60)
    objects = service.store._objects
    client, ours = multipart._client(objects), service.files("tenant").ledger._new_key("a" * 64)
    assert client.meta.endpoint_url == f"http://127.0.0.1:{s3.port}"
    for key in ours, "foreign":
        names = {"Bucket": "kiln", "Key": f"{objects.prefix}/{key}"}
        client.upload_part(
            **names, UploadId=client.create_multipart_upload(**names)["UploadId"], PartNumber=1, Body=b"x"
        )

    def unfinished():
        uploads = client.list_multipart_uploads(Bucket="kiln", Prefix=f"{objects.prefix}/")["Uploads"]
        return {upload["Key"].removeprefix(f"{objects.prefix}/") for upload in uploads}

    abort_abandoned_uploads(service)
    assert unfinished() == {ours, "foreign"}
    monkeypatch.setattr("workers.housekeeping.now", lambda: now() + timedelta(seconds=70))
    abort_abandoned_uploads(service)
    assert unfinished() == {"foreign"}
