"""The charts and tables show the profile's figures, where they can be read."""

import re

import pytest
from playwright.sync_api import expect

from gradcost.report.html.standalone import standalone_page
from gradcost.report.html.timeline import live_bytes_chart
from gradcost.units import format_bytes
from tests.support.browsing import visit
from tests.support.measuring import profile_of
from tests.support.queueing import saved
from tests.support.servers import on_sqlite
from tests.support.specs import MLP

CENTRES = """all => all.map((each) => {
    const { x, y, width, height } = each.getBoundingClientRect();
    return [each.textContent, x + width / 2, y + height / 2];
})"""
# Texts of a chart that overlap another, or that leave it.
OVERPRINTED = """() => [...document.querySelectorAll(".plot > svg")].flatMap((svg) => {
    const boxOf = (text) => text.getBoundingClientRect();
    const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
        && a.top < b.bottom - 2 && b.top < a.bottom - 2;
    const leaves = ({ left, right }) => left < boxOf(svg).left - 1 || right > boxOf(svg).right + 1;
    const texts = [...svg.querySelectorAll("text")];
    const isHit = (a) => texts.some((b) => a !== b && meet(boxOf(a), boxOf(b)));
    return texts.filter((a) => isHit(a) || leaves(boxOf(a))).map((a) => a.textContent);
})"""
OFF_SCREEN = """() => [...document.querySelectorAll("td.n")]
    .filter((cell) => cell.getBoundingClientRect().right > innerWidth).map((c) => c.textContent)"""


@pytest.fixture
def show(page, tmp_path):
    def show(profile, query=""):
        (file := tmp_path / "page.html").write_text(standalone_page(profile))
        visit(page, file.as_uri() + query)

    return show


def test_the_timeline_is_to_scale_and_can_be_read_zoomed_and_thinned(page, show, mlp_profile):
    show(mlp_profile)
    chart, memory = page.locator("#live"), mlp_profile.memory
    (_, _, zero), *_, (text, _, top) = chart.locator(".tick.y").evaluate_all(CENTRES)
    number, unit = text.replace(",", "").split()
    bytes_a_pixel = float(number) * {"B": 1, "kB": 1e3, "MB": 1e6}[unit] / (zero - top)
    stack = chart.locator(".trace").last.bounding_box()
    assert (zero - stack["y"]) == pytest.approx(memory.peak_bytes / bytes_a_pixel, abs=2)
    expect(chart.locator(".mark")).to_have_text(f"peak {format_bytes(memory.peak_bytes)}")

    chart.locator("svg[tabindex]").press("End")
    last = memory.timeline[-1]
    rows = [f"{name} {format_bytes(count)}" for name, count in last.by_category.items() if count]
    read = chart.locator(".hovertext > *").all_inner_texts()
    assert {*rows, f"together {format_bytes(last.live_bytes)}"} <= {*read}

    ticks = chart.locator(".tick.x").all_text_contents()
    y = (zero + top) / 2
    page.mouse.move(stack["x"] + stack["width"] / 2, y), page.mouse.down()
    page.mouse.move(stack["x"] + stack["width"] * 0.6, y), page.mouse.up()
    end = page.evaluate("gradcost.data('live').layout.xaxis.range[1]")
    zoomed = chart.locator(".tick.x").all_text_contents()
    assert zoomed and all(0.49 < float(t.replace(",", "").split()[0]) / end < 0.61 for t in zoomed)
    chart.get_by_role("button", name="Zoom out").press("Enter")
    assert chart.locator(".tick.x").all_text_contents() == ticks

    chart.get_by_role("button", name="parameters").press("Enter")
    # From the axis, because giving the button the focus may scroll the page.
    (_, _, new_zero), *_ = chart.locator(".tick.y").evaluate_all(CENTRES)
    lowered = (zero - stack["y"]) - (new_zero - chart.locator(".trace").last.bounding_box()["y"])
    assert lowered == pytest.approx(memory.at_peak["parameters"] / bytes_a_pixel, abs=2)
    expect(chart.locator(".mark")).to_have_count(0)

    titles = page.locator("#functions-table th").all_text_contents()
    assert len(set(titles)) == len(titles) > 5
    page.locator("#spec").get_by_role("button", name="Copy").click()
    page.get_by_label("Search").press("Control+V")
    expect(page.get_by_label("Search")).to_have_value(re.compile("^name: .*adamw"))


def test_every_byte_figure_of_an_estimate_is_marked(page, show):
    show(profile_of(MLP, strategy="checkpoint", optimizer="adamw", estimate=True))
    page.locator("#live svg[tabindex]").press("End")
    page.locator(".slice").first.hover()
    parts = "#headline, #memory, #strategy table, #modules, #functions tbody, .mark, .hovertext"
    texts = page.locator(parts).evaluate_all("all => all.map((p) => p.innerText ?? p.textContent)")
    # An axis's round figures are no claims.
    ticks = page.locator(".tick").all_text_contents()
    figures = re.findall(r"(≈\s)?\b([1-9][\d.,]* [kMG]?B)\b", "\n".join(texts))
    assert len(figures) > 30
    assert [figure for mark, figure in figures if not mark and figure not in ticks] == []


def test_an_estimates_axis_counts_the_bytes_that_move(mlp_profile):
    moment = mlp_profile.memory.timeline[0]
    timeline = [
        moment.model_copy(update={"seconds": None, "live_bytes": count}) for count in (0, 40, 50, 0)
    ]
    chart = live_bytes_chart(mlp_profile.memory.model_copy(update={"timeline": timeline}))
    assert chart["data"][0]["x"] == [0, 40, 50, 100]


def test_zooming_to_a_module_without_bytes_says_so(page, show, mlp_profile):
    sites = [site.model_copy(update={"module": None}) for site in mlp_profile.memory.at_peak_sites]
    memory = mlp_profile.memory.model_copy(update={"at_peak_sites": sites})
    show(mlp_profile.model_copy(update={"memory": memory}), "?zoom=.")
    expect(page.locator("#icicle .plot")).to_have_text("(the model) holds no bytes at the peak.")


@on_sqlite
def test_on_a_phone_figures_are_on_the_screen_and_labels_are_apart(
    page, api, database, mlp_profile
):
    # Its peak is at the very start, beside the axis.
    timeline = mlp_profile.memory.timeline
    first = max(timeline, key=lambda moment: moment.live_bytes).model_copy(update={"seconds": 0})
    memory = mlp_profile.memory.model_copy(update={"timeline": [first, *timeline]})
    early = mlp_profile.model_copy(update={"memory": memory})
    ids = [
        saved(database, early, name="a-rather-long-name", batch_size=size) for size in (8, 9, 10)
    ]
    page.set_viewport_size({"width": 360, "height": 740})
    for path in [
        "/",
        f"/jobs/{ids[0]}",
        f"/compare?base={ids[0]}&head={ids[1]}",
        "/compare?job=" + "&job=".join(ids),
        "/history?name=a-rather-long-name&over=dates",
    ]:
        visit(page, api.url + path)
        assert (page.evaluate(OFF_SCREEN), page.evaluate(OVERPRINTED)) == ([], []), path
