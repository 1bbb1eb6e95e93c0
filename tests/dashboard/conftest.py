import pytest

from benchmarks.dashboard_rig import find_chromium, open_browser


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("Chromium is not on PATH")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails its test on any dialog, script error or request to another origin."""
    page, faults, origins = browser.new_page(), [], set()
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not faults
    assert len(origins) <= 1
