from tests.data.conftest import prepared  # noqa: F401
