"""Nothing that was typed or ticked is lost, and nothing is sent twice."""

import re

from playwright.sync_api import expect

from gradcost import Client
from gradcost.schema.job import Failure
from gradcost.service.store import listing, retention, tokens
from tests.support.browsing import sign_in, skip_to_refresh, was_refused
from tests.support.processes import eventually
from tests.support.queueing import claim, saved, submit
from tests.support.servers import on_sqlite

SPEC = "model: {kind: zoo, name: gpt}\nbatch_size: 3\n"


@on_sqlite
def test_both_forms_outlast_a_refusal_a_refresh_and_going_back(page, api):
    page.goto(f"{api.url}/new")
    width, batch = page.get_by_role("textbox", name="width"), page.get_by_label("Batch size")
    text = page.locator("#spec-text")

    def all_is_there():
        expect(page.get_by_label("Zoo model")).to_have_value("deep_mlp")
        expect(width).to_have_value("32"), expect(text).to_have_value(SPEC)

    page.get_by_label("Zoo model").select_option("deep_mlp")
    width.fill("32"), text.fill(SPEC), batch.fill("0")
    batch.press("Enter")
    expect(batch).to_have_attribute("aria-invalid", "true"), was_refused(page, 422)
    all_is_there()
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        page.get_by_role("button", name="Edit as a spec").click()
    all_is_there()
    page.reload()
    all_is_there()
    batch.fill("5")
    for _ in range(2):
        batch.press("Enter")
        page.wait_for_url("**/jobs/*")
        page.go_back()
        all_is_there()
    first, second = Client(api.url).jobs()
    assert first.spec == second.spec and first.spec["model"]["args"] == {"width": 32}

    # A new visit starts afresh once the form was sent, and says what it took over.
    page.get_by_role("link", name="Workers").click()
    page.get_by_role("link", name="New job").click()
    expect(text).to_have_value(SPEC), expect(batch).to_have_value("")
    page.get_by_role("button", name="Discard it").click()
    page.get_by_role("button", name="Edit as a spec").click()
    expect(text).to_have_value(re.compile("name: gpt"))
    page.go_back(), page.go_back()
    all_is_there()


@on_sqlite
def test_an_ended_session_costs_no_spec_and_no_token_is_stored(page, api, database):
    secret = tokens.create(database, "me", ["read", "submit"])[1]
    page.goto(f"{api.url}/fit")
    sign_in(page, "gc_mistyped")
    expect(page.get_by_label("Token")).to_have_accessible_description(re.compile("not valid"))
    was_refused(page, 401)
    sign_in(page, secret)
    page.get_by_label("Spec").fill(f"{SPEC}# {secret}")
    page.get_by_label("largest batch").check()
    page.context.clear_cookies()
    page.get_by_role("button", name="Find the best").click()
    expect(page.locator("#unsent")).to_be_visible()
    sign_in(page, secret)
    expect(page.get_by_label("Spec")).to_have_value(f"{SPEC}# ")
    expect(page.get_by_label("largest batch")).to_be_checked()
    stored = "JSON.stringify([sessionStorage, localStorage, history.state])"
    assert "batch_size" in page.evaluate(stored) and "gc_" not in page.evaluate(stored)
    assert listing.count_by_status(database)["queued"] == 0
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/signin")
    assert "batch_size" not in page.evaluate(stored)


@on_sqlite
def test_a_double_click_posts_once_and_a_lost_reply_makes_no_second_job(page, api, database):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    page.goto(f"{api.url}/new")

    def lose_the_reply(route):
        api.post("/new", content=route.request.post_data)
        route.abort()

    page.route("**/new", lose_the_reply, times=1)
    (run := page.get_by_role("button", name="Run: A small GPT")).click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    assert "ERR_FAILED" in page.faults.pop()
    run.dblclick()
    page.wait_for_url("**/jobs/*")
    assert (len(posts), listing.count_by_status(database)["queued"]) == (2, 1)
    page.locator("[action$=cancel]").evaluate(
        "form => [form.requestSubmit(), form.requestSubmit()]"
    )
    expect(page.locator(".heading .status")).to_have_text("cancelled")
    assert len(posts) == 3


@on_sqlite
def test_a_refresh_keeps_rows_and_clicks_and_ticks_last_as_long_as_their_jobs(
    page, api, database, mlp_profile
):
    ids = {name: saved(database, mlp_profile, name=name) for name in "abcd"}
    submit(database, name="e")
    page.clock.install()
    page.goto(api.url)
    for name in "abcd":
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("searchbox").fill("half typed")
    row = page.locator(f"#row-{ids['a']}").element_handle()
    claim(database).fail(Failure(kind="crash", message="it broke"), "")
    retention.delete(database, ids["d"])
    skip_to_refresh(page)
    expect(page.locator("#ticked")).to_have_text("A ticked job was deleted. 3 jobs are ticked.")
    expect(page.locator("#jobs .status").first).to_have_text("failed")
    assert row.evaluate("row => row.isConnected")

    # A new job would push the link from under the pressed button.
    page.locator(f"#link-{ids['a']}").hover()
    page.mouse.down()
    submit(database, name="f")
    # The second refresh is set off only once the first has been dealt with.
    refreshes = []
    page.on("requestfinished", lambda request: refreshes.append(request))
    eventually(lambda: skip_to_refresh(page) or len(refreshes) >= 2)
    page.mouse.up()
    page.wait_for_url(f"**/jobs/{ids['a']}")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("half typed")

    page.get_by_role("searchbox").fill("nothing like it")
    with page.expect_response("**/ticks?*"):
        page.get_by_role("searchbox").press("Enter")
    expect(page.locator("#ticked")).to_have_text("3 jobs are ticked, 3 of them not in this list.")
    retention.delete(database, ids["c"])
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#ticked")).to_contain_text("was deleted. 2 jobs")
    page.get_by_role("button", name="Compare").click()
    page.wait_for_url(f"**/compare?base={ids['a']}&head={ids['b']}")
    page.go_back(), page.go_back()
    expect(page.locator("#jobs :checked")).to_have_count(2)
    expect(page.get_by_role("searchbox")).to_have_value("")
