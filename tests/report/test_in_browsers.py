"""The HTML report as a reader uses it, in Chromium and in Firefox, on a model of over 100 layers."""

import re
import shutil
from contextlib import chdir
from math import dist

import onnx
import pytest

from bnfold.cli import app
from bnfold.quantization.description import describe
from bnfold.report.files import write_reports
from bnfold.report.runs import Invocation, Run
from tests.helpers import browsers
from tests.helpers.browsers import BACKSPACE, DESKTOP, END, ENTER, HEIGHT, PHONE, RIGHT, SHIFT, TAB
from tests.helpers.nets import SAMPLES, build
from tests.helpers.reports import HOSTILE, QUANTIZED, dense_net, with_hostile_names

NO_SCRIPTS, NO_STYLES = "script-src 'none'", "default-src 'none'"
SEARCH, FIRST_CELLS = "#search input", "tbody td:first-child"
LAYERS = 104
# They differ at the start, in the middle and at the end.
LONG_NAMES = [
    f"/model/{side}/stages.{stage}/blocks/residual_branch/channel_mixer/{last}/Conv"
    for side, stage, last in (("encoder", 1, "up"), ("decoder", 1, "up"), ("encoder", 2, "up"), ("encoder", 1, "down"))
]


@pytest.fixture(scope="module", params=browsers.BROWSERS)
def browser(request):
    with browsers.started(request.param) as started:
        yield started


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    with chdir(folder):
        onnx.save(dense_net(blocks=13, layers=8), "dense.onnx")
        onnx.save(with_hostile_names(), "hostile.onnx")
        onnx.save(build(lambda n: [n.bn(n.conv(name=name)) for name in LONG_NAMES]), "long.onnx")
        models = [shutil.copy(path, path.name) for path in SAMPLES]
        for name, words in (
            ("dense", ["dense.onnx"]),
            ("hostile", ["hostile.onnx"]),
            ("long", ["long.onnx"]),
            ("folder", [*models, "absent.onnx"]),
        ):
            app.run(["fuse", *words, "--max-left", "1000", "--report", f"{name}.html"])
    run = Run(["m.onnx"], "ok", describe(QUANTIZED))
    write_reports([folder / "int8.html"], Invocation("quantize", "bnfold quantize"), [run])
    return folder


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_pointing_names_the_nearest_marker_of_a_plot_as_wide_as_the_page(browser, reports, width):
    browser.open(reports / "dense.html", width, policy=NO_SCRIPTS)
    labels = browser.value("[...all('.plot')[0].querySelectorAll('rect')].map((marker) => marker.textContent)")
    browser.open(reports / "dense.html", width)
    browser.value("all('figure')[0].scrollIntoView({block: 'center'})")
    plot, *markers = browser.value("[all('.plot')[0], ...all('.plot')[0].querySelectorAll('rect')].map(box)")
    assert len(set(labels)) > 100 and plot["width"] > 0.75 * width
    centres = [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in markers]
    places = [(round(x) + 1, round(y)) for x, y in centres[5::20]]
    browser.value(
        "document.addEventListener('pointermove', () => (window.named ??= []).push(all('figcaption')[0].textContent))"
    )
    browser.point_at(places)
    nearest = [min(zip(centres, labels, strict=True), key=lambda marker: dist(marker[0], place))[1] for place in places]
    assert browser.value("window.named") == nearest


def test_the_keyboard_goes_from_layer_to_layer_with_the_caption_in_view(browser, reports):
    browser.open(reports / "dense.html", PHONE, height=300)
    browser.value("all('.plot')[1].focus()")
    captions = []
    for keys in (RIGHT, RIGHT, END):
        browser.press(keys)
        text, place = browser.value("[all('figcaption')[1].textContent, box(all('figcaption')[1])]")
        assert place["top"] >= 0 and place["bottom"] <= 301
        marker, bar = browser.value("[box(all('.current')[0]), box(all('#search')[0])]")
        assert bar["bottom"] <= marker["top"] + 1 and marker["bottom"] <= place["top"] + 1
        captions.append(text.partition(":")[0])
    assert len(set(captions)) == 3 and captions[0] == "Conv_0"


def test_one_search_finds_any_node_and_never_across_cells(browser, reports):
    def found(text):
        browser.value(f"all('{SEARCH}')[0].value = ''")
        browser.type(SEARCH, text)
        return browser.texts(FIRST_CELLS)

    browser.open(reports / "dense.html")
    at_first = browser.texts(FIRST_CELLS)
    for name in (f"/features/denseblock12/denselayer7/{norm}/BatchNormalization" for norm in ("norm1", "norm2")):
        assert name not in at_first and name in found(name[15:-15].upper())
    # The next cell of `Conv_9` is its operator in one table, and its spread in the other.
    assert found("Conv_9Conv") == [] and "No row holds" in browser.texts("#matches")[0]
    assert {name for name in found("Conv_91 ") if name.startswith("Conv")} == {"Conv_91"}
    assert len(found("n")) == 300 and "The first 300" in browser.texts("#matches")[0]
    assert found(" ") == at_first and browser.texts("#matches") == [""]
    browser.value("scrollTo(0, 2000)")
    assert 0 <= browser.value(f"box(all('{SEARCH}')[0]).top") < 20


def test_a_search_opens_the_model_and_the_list_that_hold_the_match(browser, reports):
    browser.open(reports / "folder.html")
    browser.type(SEARCH, "/4/4.2/4.2.0/conv")
    assert [text.split(":")[0] for text in browser.texts("h2")] == ["mobilenet.onnx"]
    assert "/4/4.2/4.2.0/Conv" in browser.texts(FIRST_CELLS)
    browser.open(reports / "dense.html")
    tensor = browser.value("all('td details ul code').pop().textContent")
    browser.type(SEARCH, tensor)
    assert tensor in browser.texts("td code")


def marked(browser):
    """For each plot that is shown, the layers whose markers are not dimmed."""
    return browser.value("""shown(".plot").map((plot) => {
      const bright = [...plot.querySelectorAll("rect")].filter((marker) => getComputedStyle(marker).opacity === "1");
      return [...new Set(bright.map((marker) => marker.dataset.node))].sort();
    })""")


# Whether all of an element's first line can be seen, with nothing on top of it.
IS_IN_VIEW = """((element) => {
  const { left, top } = element.getClientRects()[0];
  return [2, 10].every((down) => element.contains(document.elementFromPoint(left + 5, top + down)));
})"""


def test_a_search_marks_its_layers_in_the_plots(browser, reports):
    browser.open(reports / "dense.html")
    at_first = marked(browser), browser.texts("figcaption")
    browser.type(SEARCH, "onv_10")
    assert marked(browser) == 2 * [["Conv_10", "Conv_100", "Conv_101", "Conv_102", "Conv_103"]]
    browser.press(6 * BACKSPACE + "Conv_10")
    assert marked(browser) == 2 * [["Conv_10"]]
    assert [re.split("[ :]", text)[0] for text in browser.texts("figcaption")] == 2 * ["Conv_10"]
    browser.press(7 * BACKSPACE)
    assert (marked(browser), browser.texts("figcaption")) == at_first


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_the_row_of_that_very_name_is_first_and_in_view(browser, reports, width):
    tables = f"all('section:has(figure)').map((section) => [...section.querySelectorAll('{FIRST_CELLS}')])"
    browser.open(reports / "dense.html", width)
    browser.value("all('section:has(figure) th:first-child button').forEach((title) => (title.click(), title.click()))")
    order = browser.value(f"{tables}.flat().map((cell) => cell.textContent)")
    browser.type(SEARCH, "Conv_1")
    firsts = f"{tables}.map((cells) => cells.find((cell) => cell.checkVisibility()))"
    assert browser.value(f"{firsts}.map((cell) => cell.textContent)") == 2 * ["Conv_1"]
    assert browser.value(f"{firsts}.some({IS_IN_VIEW}) && {IS_IN_VIEW}(all('#matches')[0])")
    browser.press(6 * BACKSPACE)
    assert browser.value(f"{tables}.flat().map((cell) => cell.textContent)") == order


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_a_search_stays_in_the_readers_section_and_returns_to_the_same_place(browser, reports, width):
    figure = "all('figure')[1]"
    browser.open(reports / "dense.html", width)
    browser.value("all('label input').forEach((checkbox) => (checkbox.checked = true))")
    browser.value(f"scrollBy(0, box({figure}).top - 120)")
    for text in ("Conv_7", "no such name"):
        top = browser.value(f"box({figure}).top")
        browser.value(f"all('{SEARCH}')[0].focus()")
        browser.press(text)
        if text == "Conv_7":
            assert browser.value(f"{IS_IN_VIEW}({figure}.parentElement.querySelector('td'))")
        browser.press(len(text) * BACKSPACE)
        # Firefox scrolls by whole pixels.
        assert browser.value(f"box({figure}).top") == pytest.approx(top, abs=2)


@pytest.mark.parametrize(
    "copied", ["`{name}`", "`...{end}`:", "...{end}", " `...{end}", "…{end}", "/model/dec…up/Conv"]
)
def test_a_name_is_found_as_the_terminal_or_a_plot_shows_it(browser, reports, copied):
    name = LONG_NAMES[1]
    browser.open(reports / "long.html")
    browser.type(SEARCH, copied.format(name=name, end=name[8:]))
    assert marked(browser) == 2 * [[name]]


def test_shortened_labels_keep_what_tells_the_names_apart(browser, reports):
    browser.open(reports / "long.html", DESKTOP, policy=NO_SCRIPTS)
    whole = [text.split()[0] for text in browser.texts(".callout")]
    assert len(whole) == 6 and set(whole) <= set(LONG_NAMES)
    browser.open(reports / "long.html", PHONE, policy=NO_SCRIPTS)
    for name, label in zip(whole, browser.texts(".callout"), strict=True):
        assert "…" in label and all(part in label.split()[0] for part in re.findall(r"..coder|\d|up|down", name))


@pytest.mark.parametrize("centimetres", [14, 17, 20])
def test_paper_has_each_plot_whole_with_nothing_on_top(browser, reports, centimetres):
    sheets = browser.printed(reports / "long.html", centimetres)
    legends = ("(?m)^relative error", "lower is better")
    with_legend = [sheet for sheet in sheets for legend in legends if re.search(legend, sheet)]
    assert len(with_legend) == 2 and all("depth" in sheet.splitlines() for sheet in with_legend)
    assert not re.search("Point at|Find a node|Show all", "".join(sheets))


@pytest.mark.parametrize(("width", "policy"), [(DESKTOP, None), (800, None), (800, NO_SCRIPTS), (PHONE, None)])
def test_the_focus_never_hides_behind_the_search_bar_or_a_header(browser, reports, width, policy):
    browser.open(reports / "dense.html", width, policy=policy, height=400)
    browser.value("all('label input').forEach((checkbox) => (checkbox.checked = true))")
    # Backwards, since the focus then comes in at the top of the screen.
    for start in ("all('label input').pop()", "all('section:first-of-type summary')[30]"):
        browser.value(f"{start}.focus()")
        for _ in range(15):
            browser.press(TAB, holding=SHIFT)
            assert browser.value(f"{IS_IN_VIEW}(document.activeElement)")


def test_sorting_takes_in_the_rows_that_were_hidden(browser, reports):
    browser.open(reports / "dense.html")
    table = "section:has(td[data-title=Allowed]):has(figure)"
    deepest = max(map(int, browser.value(f"all('{table} td[data-title=Depth]').map((cell) => cell.textContent)")))
    for _ in range(2):
        browser.click(f"{table} th:nth-child(6) button")
    assert browser.texts(f"{table} td[data-title=Depth]") == [str(deepest - rank) for rank in range(3)]


def test_many_normalizations_that_stay_are_a_summary_with_every_row_on_request(browser, reports):
    browser.open(reports / "dense.html", policy=NO_SCRIPTS)
    counts = [int(text.split()[0]) for text in browser.texts("section:first-of-type .caption")]
    assert sum(counts) > 90 and browser.value("box(all('section')[0]).height") < 2 * HEIGHT
    assert browser.texts(SEARCH) == [] and len(browser.texts("figure")) == 2
    browser.click("section:first-of-type label")
    assert len(browser.texts("section:first-of-type .table:first-of-type tbody tr")) == counts[0]


def test_the_plots_read_where_styles_are_blocked_too(browser, reports):
    browser.open(reports / "dense.html", policy=NO_STYLES)
    boxes = browser.value("all('.plot .ticks text, .plot rect').map(box)")
    assert len(boxes) > 2 * LAYERS and all(0 <= box["left"] < box["right"] <= DESKTOP for box in boxes)


# The numbers and flags that lie on two lines, or beyond the screen.
BROKEN = """(() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  while (texts.nextNode()) {
    const node = texts.currentNode, range = new Range();
    if (!node.parentElement.checkVisibility() || node.parentElement.closest("script, title")) continue;
    for (const match of node.data.matchAll(/--[a-z-]+|\\d\\.\\d+(e-\\d+| dB|x)/g)) {
      range.setStart(node, match.index), range.setEnd(node, match.index + match[0].length);
      const lines = [...range.getClientRects()];
      if (lines.some((line) => line.top !== lines[0].top || line.right > innerWidth)) broken.push(match[0]);
    }
  }
  return broken;
})()"""


@pytest.mark.parametrize(
    ("name", "policy"), [("dense", None), ("dense", NO_SCRIPTS), ("folder", None), ("int8", None), ("long", None)]
)
def test_a_phone_shows_every_cell_and_breaks_no_number_or_flag(browser, reports, name, policy):
    browser.open(reports / f"{name}.html", PHONE, policy=policy)
    browser.value("all('details, label input').forEach((part) => (part.open = part.checked = true))")
    assert browser.value("all('td').filter((cell) => cell.textContent && !cell.checkVisibility()).length") == 0
    boxes = browser.value("shown('html, td, .plot text').map(box)")
    assert all(0 <= box["left"] <= box["right"] <= PHONE for box in boxes)
    # Where a line ends depends on the fonts, so several widths are tried.
    for width in range(PHONE - 60, PHONE + 1, 12):
        browser.value(f"document.body.style.maxWidth = '{width}px'")
        assert browser.value(BROKEN) == []


@pytest.mark.parametrize("policy", [None, NO_SCRIPTS])
def test_a_link_opens_its_model_in_view_and_with_the_focus_every_time(browser, reports, policy):
    browser.open(reports / "folder.html", PHONE, policy=policy)
    link, model = "tbody tr:nth-child(3) a", "all('.model')[2]"
    for _ in range(2):
        browser.value(f"all('{link}')[0].focus()")
        browser.press(ENTER)
        assert browser.value(f"{model}.open") and 0 <= browser.value(f"box({model}).top") < HEIGHT / 2
        assert browser.value(f"document.elementFromPoint(99, box({model}).top + 15).closest('summary') !== null")
        browser.press(TAB)
        assert browser.value(f"{model}.contains(document.activeElement)")
        browser.value(f"({model}.open = false, scrollTo(0, 0))")


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


# Each text's colour, with the first opaque background behind it.
COLOURS = """shown("body, body *:not(svg *, svg)").map((element) => {
  let behind = element;
  while (getComputedStyle(behind).backgroundColor.startsWith("rgba")) behind = behind.parentElement;
  const text = getComputedStyle(element, element.placeholder ? "::placeholder" : null);
  return [text.color, getComputedStyle(behind).backgroundColor].join("/");
})"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(browser, reports, scheme):
    browser.open(reports / "folder.html", scheme=scheme)
    browser.value("all('details').forEach((details) => (details.open = true))")
    pairs = [[*map(luminance, pair.split("/"))] for pair in browser.value(COLOURS)]
    assert (pairs[0][1] < 0.5) == (scheme == "dark")
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5


def test_names_stay_text(browser, reports):
    """Without the page's own policy against scripts, which would hide a lapse in the escaping."""
    source, removed = re.subn(r"<meta http-equiv[^>]*>", "", (reports / "hostile.html").read_text(encoding="utf-8"))
    (reports / "open.html").write_text(source, encoding="utf-8")
    browser.open(reports / "open.html")
    browser.type(SEARCH, HOSTILE[1])
    assert removed == 1 and HOSTILE[1] in browser.texts(FIRST_CELLS)
    browser.value(f"all('{SEARCH}')[0].value = ''")
    browser.type(SEARCH, f"`{HOSTILE[4]} 1`")
    assert marked(browser) == 2 * [[f"{HOSTILE[4]} 1"]]
    assert browser.value("[document.title, all('script, h6, img').length]") == ["bnfold fuse: ok", 1]
