import pytest
from support.images import create_domain


@pytest.fixture
def source_rows():
    """Write the source directory `a`, and return its (path, class name) pairs."""
    return create_domain("a", 3)


@pytest.fixture
def target_rows():
    """Write the target directory `b`, and return its (path, class name) pairs."""
    return create_domain("b", 3)
