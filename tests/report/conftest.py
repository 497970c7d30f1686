import pytest

from tests.support.programs import program


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        # Drawing the charts can outlast Playwright's 30 s on a busy machine.
        opened.set_default_timeout(300_000)
        yield opened
