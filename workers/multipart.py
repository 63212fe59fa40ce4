"""Aborts S3's multipart uploads whose writer was killed. S3 hides their parts, and bills for them, until somebody does.

obstore has no call that lists or aborts an upload, so this takes its settings over to botocore.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from obstore.store import S3Store

# These are the keys that the ledger draws. The bucket may hold other programs' uploads too.
_OUR_KEY = re.compile(r"(tenants/[^/]+/)?sha256/[0-9a-f]{2}/[0-9a-f]{64}(\.[0-9a-f]+)?")


def abort_uploads(store: S3Store, before: datetime) -> Iterator[str]:
    """Aborts the service's uploads that began `before` that time, and yields their keys. Raises `OSError`."""
    bucket, prefix = store.config["bucket"], f"{store.prefix}/" if store.prefix else ""
    try:
        client = _client(store)
        for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix):
            for upload in page.get("Uploads", ()):
                if not _OUR_KEY.fullmatch(key := upload["Key"].removeprefix(prefix)):
                    continue
                names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                with suppress(client.exceptions.NoSuchUpload):  # It has ended, or another worker has aborted it.
                    if (began := upload.get("Initiated") or _first_part_at(client, names)) and began < before:
                        client.abort_multipart_upload(**names)
                        yield key
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"S3's unfinished uploads cannot be listed and aborted: {error}") from None


def _first_part_at(client: Any, names: dict[str, str]) -> datetime | None:
    """SeaweedFS does not say when an upload began."""
    return min((part["LastModified"] for part in client.list_parts(**names).get("Parts", ())), default=None)


def _client(store: S3Store) -> Any:
    """botocore finds the credentials as obstore does, but has other names for the endpoint and the region."""

    def setting(name: str) -> str | None:
        return str(dict(store.config).get(name) or "") or os.environ.get(f"AWS_{name.upper()}")

    endpoint = setting("endpoint_url_s3") or setting("endpoint_url") or setting("endpoint")
    style = "virtual" if setting("virtual_hosted_style_request") in ("true", "True", "1") else "path"
    if endpoint and style == "virtual":  # obstore takes such an endpoint with the bucket in it, and botocore without.
        endpoint = endpoint.replace(f"//{store.config['bucket']}.", "//", 1)
    region = setting("region") or setting("default_region") or "us-east-1"
    config = Config(s3={"addressing_style": style}, connect_timeout=10, retries={"total_max_attempts": 2})
    return botocore.session.Session().create_client("s3", region, endpoint_url=endpoint, config=config)
