import pytest

from tests.support.browser import chromium
from tests.support.site import Site


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def site(browser, service):
    with Site(browser, service) as started:
        yield started
