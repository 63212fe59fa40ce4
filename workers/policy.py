"""What the service's settings mean for the sandbox of one tenant's compile."""

import hashlib
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sqlalchemy import make_url

from compiler.bundle.cache import TENANTS, cache_root
from workers.sandbox import Policy
from workers.settings import Settings


def policy_for(tenant: str, settings: Settings) -> Policy:
    """Returns the sandbox policy of the tenant's compiles.

    Each tenant has a cache of its own, since what a compile leaves there is linked into later libraries.
    """
    caches = cache_root().absolute() / TENANTS
    own = caches / hashlib.sha256(tenant.encode()).hexdigest()[:16]
    return Policy(str(own), [str(path) for path in (caches, *_local_stores(settings))], settings.pass_network)


def _local_stores(settings: Settings) -> list[Path]:
    stores = [settings.data]
    if (files := urlsplit(settings.files_url)).scheme == "file":
        stores.append(Path(unquote(files.path)))
    if (database := make_url(settings.database_url)).get_backend_name() == "sqlite":
        stores += [Path(f"{database.database}{suffix}") for suffix in ("", "-wal", "-shm")]
    return stores
