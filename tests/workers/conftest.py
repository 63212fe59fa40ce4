import pytest

from tests.service.servers import pgbouncer
from workers.service import Service
from workers.settings import Settings


@pytest.fixture(scope="session")
def pooler_port(postgres):
    with pgbouncer(postgres) as port:
        yield port


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """A test may also ask for "pgbouncer"."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/jobs.db"
    postgres = request.getfixturevalue("postgres")
    port = request.getfixturevalue("pooler_port") if request.param == "pgbouncer" else postgres.port
    return postgres.settings()["KILN_DATABASE_URL"].replace(f":{postgres.port}/", f":{port}/")


@pytest.fixture
def open_service(database_url, tmp_path):
    """Services in this process, which share their records and files."""
    opened = []

    def open_service(**settings):
        urls = {"broker_url": f"sqla+sqlite:///{tmp_path}/queue.db", "files_url": (tmp_path / "files").as_uri()}
        settings = Settings(data=tmp_path, database_url=database_url, **urls).model_copy(update=settings)
        opened.append(Service(settings))
        return opened[-1]

    yield open_service
    for service in opened:
        service.database.engine.dispose()
    (tmp_path / "jobs.db.reserve").unlink(missing_ok=True)  # pytest keeps the folders of its last runs.


@pytest.fixture
def service(open_service):
    return open_service()


@pytest.fixture
def database(service):
    return service.database


@pytest.fixture
def jobs(service):
    return service.jobs("tenant")
