import pytest

from tests.support.browser import launch_chromium


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser context. The page's `post_urls` lists its POST requests.

    The test fails if a page raises a script error, violates its Content Security Policy or requests another origin.
    """
    contexts, violations = [], []

    def open_page(url, **context_options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **context_options))
        page = contexts[-1].new_page()
        page.post_urls = []
        allowed_prefixes = ("/".join(url.split("/")[:3]) + "/", "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or violations.append(request.url))
        page.on("request", lambda request: request.method == "POST" and page.post_urls.append(request.url))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and violations.append(message.text)
        )
        page.on("pageerror", lambda error: violations.append(error))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert violations == []
