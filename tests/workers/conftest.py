import pytest

from workers.records import Database, Jobs


@pytest.fixture
def database(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/jobs.db")
    yield database
    database.engine.dispose()


@pytest.fixture
def jobs(database):
    return Jobs(database, "tenant")
