import pytest

from tests.product.manual import Page


@pytest.fixture
def page(request, spawn, cleanup, tmp_path):
    yield (page := Page(request.param, spawn, cleanup, tmp_path))
    assert not page.unused, "some examples were not run"
