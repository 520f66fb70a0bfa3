import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import program

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails its test on an error in the console, or on a request to anywhere but this machine."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.faults = faults = []
        own = ("http://127.0.0.1:", "file:", "data:", "blob:")
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        context.on(
            "request", lambda request: request.url.startswith(own) or faults.append(request.url)
        )
        yield page
    assert faults == []
