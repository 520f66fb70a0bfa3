"""What tests do with a page in Chromium."""


def drawn(page):
    page.wait_for_function(
        "() => [...document.querySelectorAll('.chart')].every(c => 'drawn' in c.dataset)"
    )


def visit(page, url):
    page.goto(url)
    drawn(page)


def skip_to_refresh(page):
    """Skip the pause of a live page, whose `page.clock` was installed before it was opened."""
    page.clock.fast_forward(1500)


def was_refused(page, status):
    """A browser reports the status of a refusal in its console."""
    assert f"status of {status}" in page.faults.pop()


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.get_by_label("Token").press("Enter")
