from tests.bundle.conftest import toy_bundle  # noqa: F401
