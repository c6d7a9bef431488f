"""Report files: what they say, when they are written, and that a model's names stay text in them."""

import re
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.comparison.result import Gate, LayerCloseness
from bnfold.fusion import steps
from bnfold.fusion.result import Ranges, Span
from bnfold.fusion.rewriting.reasons import HINTS
from bnfold.measuring.result import OutputCloseness, PartCloseness
from tests.helpers.nets import ROOT, build
from tests.helpers.pairs import fused, input_of, scaled
from tests.helpers.reports import (
    BOTH,
    HOSTILE,
    QUANTIZED,
    dense_net,
    html_source,
    markdown,
    pages,
    with_hostile_names,
    words,
)


class Tags(list):
    def __init__(self, page):
        parser = HTMLParser()
        parser.handle_starttag = lambda tag, _: self.append(tag)
        parser.feed(page)


def plots():
    return re.findall(r"<figure.*?</figure>", html_source(), re.DOTALL)


def test_a_report_has_the_verdict_first_and_the_json_s_figures(command, sample):
    result = command("fuse", sample("speech"), "--equalize", "--json", *BOTH).json
    worst = max(result["verification"]["changes"], key=lambda row: row["channel_error"] / (row["allowance"] or 1))
    assert result["kept"]
    for page in pages():
        assert page.split()[:3] == ["bnfold", "fuse:", "ok"]
        assert page.index("computes the same") < page.index(f"{result['after']['bytes']:,}")
        assert all(kept[key] in page for kept in result["kept"] for key in ("node", "code"))
        assert all(kept[key].replace("`", "") in page for kept in result["kept"] for key in ("reason", "cure"))
        assert re.search(
            rf"{re.escape(worst['node'])}\s*{worst['op_type']}\s*agrees\s*{worst['channel_error']:.1e}", page
        )
    errors, ranges = plots()
    assert "allowed" in errors and all(stage in ranges for stage in ("original", "folded", "equalized"))


def test_the_same_results_give_the_same_file(command, sample):
    made = [(command("fuse", sample(), *BOTH).code, Path("r.HTML").read_bytes()) for _ in range(2)]
    assert made[0] == made[1]


@pytest.mark.parametrize(
    ("line", "code", "status", "said"),
    [
        ("inspect speech.onnx", 0, "ok", "2 of 5 normalizations would stay"),
        ("fuse speech.onnx --no-verify", 0, "ok", "Not verified"),
        ("fuse speech.onnx --max-kept 0", 1, "gate-failed", "pads with zeros"),
        ("verify model.onnx wrong.onnx", 1, "mismatch", "differs in channel 2"),
        ("verify model.onnx nan.onnx", 1, "mismatch", "gives NaN"),
        ("verify model.onnx speech.onnx", 1, "mismatch", "is gone"),
        ("compare model.onnx wrong.onnx --min-snr 90", 1, "gate-failed", "The largest drops"),
        ("compare model.onnx nan.onnx", 1, "mismatch", "NaN"),
        ("compare model.onnx model.onnx", 0, "ok", "random inputs"),
        ("fuse absent.onnx", 2, "error", "absent.onnx does not exist"),
        ("verify model.onnx --no-such-flag", 2, "error", "--no-such-flag"),
        ("fuse huge.onnx", 3, "unverified", "too large to generate"),
    ],
)
def test_it_is_written_on_every_exit_code(command, sample, save, line, code, status, said):
    model = build(lambda n: n.Relu(n.bn(n.conv())))
    sample("speech"), save(model), save(build(lambda n: n.bn(n.conv(n.input(1, 4, 10**6, 10**6)))), "huge.onnx")
    for name, factor in (("wrong", 1.1), ("nan", np.nan)):
        save(scaled(right := fused(model), input_of(right, "Conv"), 2, factor), f"{name}.onnx")
    assert command(*line.split(), *BOTH).code == code
    for page in pages():
        assert page.split()[:3] == ["bnfold", f"{line.split()[0]}:", status] and said in page


def test_it_is_written_on_ctrl_c(command, sample, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "fold_model", interrupted)
    assert command("fuse", sample(), *BOTH).code == 130
    assert all("fuse: interrupted" in page for page in pages())


def test_python_writes_it_too(sample, tmp_path):
    path, report = sample("speech"), tmp_path / "r.md"
    with pytest.raises(bnfold.RejectedError):
        bnfold.fuse(path, max_kept=0, report=report)
    assert "gate-failed" in markdown(report)
    for function in (bnfold.verify, bnfold.compare):
        function(path, path, report=[report])
        assert f"bnfold {function.__name__}: ok" in markdown(report)


@pytest.mark.parametrize(
    ("name", "said"), [("r.txt", ".md or .html"), ("absent/r.md", "does not exist"), ("r.html", "[report]")]
)
def test_a_report_that_cannot_be_written_stops_the_work_before_it_starts(command, sample, monkeypatch, name, said):
    monkeypatch.delitem(sys.modules, "bnfold.report.html.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    ran = command("fuse", sample(), "--report", name, "--report", "other.md")
    assert (ran.code, said in ran.err, said in words(markdown("other.md"))) == (2, True, True)
    assert not Path("resnet.fused.onnx").exists()
    assert command("fuse", sample(), "--report", "other.md").code == 0


def test_a_long_list_is_cut_short_in_markdown_alone(command, save):
    command("inspect", save(build(lambda n: [n.bn(n.opaque(), name=f"stays{i}.") for i in range(40)])), *BOTH)
    assert [sum(f"stays{i}." in page for i in range(40)) for page in pages()] == [25, 40]
    assert "And 15 more" in pages()[0]


@pytest.mark.parametrize(
    ("make", "around"),
    [
        (lambda n: n.padded_conv(n.Identity(n.bn(n.Dropout(n.Relu(n.conv()))))), "Relu! Dropout [BN] Identity Conv!"),
        (lambda n: n.bn(n.input(2, 4)), "input! [BN] output!"),
        (lambda n: n.Relu(n.bn(n.conv(), var=-1)), "input Conv [BN!] Relu output"),
        (lambda n: (n.Relu(n.bn(x := n.conv())), n.Tanh(x)), "input Conv [BN] Relu! (Tanh!)"),
    ],
)
def test_a_survivor_s_neighbours_and_its_obstacle(command, save, make, around):
    (kept,) = command("inspect", save(build(make)), "--json", *BOTH).json["kept"]
    shown = [
        {"itself": "[{}]", "elsewhere": "({})"}.get(neighbour["side"], "{}").format(
            neighbour["op_type"] + "!" * neighbour["is_obstacle"]
        )
        for neighbour in kept["neighbours"]
    ]
    assert " ".join(shown).replace("BatchNormalization", "BN") == around
    assert html_source().count("<mark>") == around.count("!")


@pytest.mark.parametrize("options", [{}, {"equalize": True}, {"target": "onnxruntime"}], ids=str)
def test_unnamed_nodes_join_on_their_layer(options):
    model = build(lambda n: n.conv(n.bn(n.Relu(n.bn(n.conv(n.Relu(n.bn(n.conv(), gamma=[9, 1, 1, 0.1]))))))))
    for node in model.graph.node:
        node.ClearField("name")
    result = bnfold.fuse(model, **options)
    layers = [node.output[0] for node in result.model.graph.node if "Conv" in node.op_type]
    assert [name for fold in result.folded for name in fold.layers] == layers == [row.layer for row in result.ranges]
    assert set(layers) <= {row.layer for row in result.verification.changes}
    assert set(layers) <= {row.layer for row in bnfold.compare(model, result.model).layers}


def test_ranges_are_those_of_the_weights():
    weights = np.float32([1, 2, 4]).reshape(3, 1, 1, 1)
    model = build(lambda n: n.bn(n.Conv(n.input(1, 1, 2, 2), weights), 3, gamma=[-10, 1, 0], var=1, epsilon=0.0))
    (ranges,) = bnfold.fuse(model, dry_run=True).ranges
    assert [[*vars(span).values()] for span in (ranges.original, ranges.folded)] == [[1, 2, 4], [2, 2, 10]]


@pytest.fixture
def hostile(command, save):
    assert command("fuse", save(with_hostile_names(), "<h6>[a](b).onnx"), "absent <h6>.onnx", *BOTH).code == 2
    return [name.replace("\n", "\\n") for name in HOSTILE]


def test_names_stay_text_in_markdown(hostile):
    page = markdown()
    assert set(re.findall(r"<(\w+)", page)) == {
        "h2",
        "h3",
        "h4",
        "p",
        "strong",
        "code",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert all(f"\n{name}{end}\n" in words(page) for name in hostile for end in ("", " 1", " 3"))
    assert set(re.findall(r"<strong>(.*?)<", page)) == {"Verdict:"}


def test_names_stay_text_in_html(hostile):
    tags = Tags(html_source())
    assert (tags.count("script"), tags.count("h6"), tags.count("img")) == (1, 0, 0)
    assert all(f"{name}{end}" in pages()[1] for name in hostile for end in ("", " 1", " 2", " 3"))
    assert set(re.findall(r'<a href="(.)', html_source())) == {"#"}


def test_a_summary_puts_failures_first_and_links_to_each_model(command, sample, save):
    for name in "abc":
        save(model := build(lambda n: n.bn(n.conv())), f"{name}.onnx")
        save(scaled(fused(model), input_of(fused(model), "Conv"), 0, 1 + (name == "b")), f"{name}.fused.onnx")
    save(model, "lonely.onnx")
    assert command("verify", "--tolerance", 0.001, *BOTH).code == 1
    source = html_source()
    rows = re.findall(r'<tr( class="failed")?><td[^>]*><a href="#([\w-]+)"><code>(.*?)<', source)
    assert [(bool(failed), name) for failed, _, name in rows] == [
        (True, "b.onnx"),
        (False, "a.onnx"),
        (False, "c.onnx"),
    ]
    assert all(re.search(rf'<summary><h2><code>{name}.*\s*<p [^>]*id="{target}"', source) for _, target, name in rows)
    for page in pages():
        assert page.index("lonely.onnx has no partner") < page.index("the models differ")
        for fact in (
            "bnfold verify --tolerance 0.001",
            "random inputs: 2 samples",
            "in 1 of 3 models",
            onnx.__version__,
        ):
            assert fact in page


def test_a_failed_fuse_claims_no_fold_and_gives_the_reason(command, sample):
    ran = command("fuse", sample("speech"), "--leftover", "mul-add", "--max-kept", 0, *BOTH)
    assert "Folded" not in ran.out and "--leftover conv" in ran.err
    for page in pages():
        assert "Would fold" in page and "No model was written" in page and "After" not in page
    assert command("fuse", "speech.onnx", "--leftover", "conv", "--max-kept", 0).code == 0


def test_every_flag_in_a_message_exists_and_every_hint_runs(command, sample):
    helps = "".join(command(name, "--help").out for name in ("fuse", "verify", "compare", "quantize"))
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "bnfold").rglob("*.py"))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", sources)) <= {*re.findall(r"--[a-z][a-z-]+", helps), "--version"}
    for hint in set(HINTS.values()):
        assert "--" not in re.sub(r"`[^`]*`", "", hint)
        for flags in re.findall(r"[Aa]dd `(--[^`]*)`", hint):
            assert command("inspect", sample(), *flags.split()).code == 0


def test_a_value_that_is_not_finite_is_drawn_apart(command, save):
    model = build(lambda n: n.Relu(n.bn(n.conv())))
    save(model), save(scaled(fused(model), input_of(fused(model), "Conv"), 2, np.nan), "nan.onnx")
    for name in ("verify", "compare"):
        command(name, "model.onnx", "nan.onnx", *BOTH)
        (plot,) = plots()
        row = re.search(r'y="([\d.]+)" dy="4">inf, NaN<', plot)[1]
        assert re.search(rf'<rect [^>]* y="{row}"', plot) and "999" not in words(plot)


def test_the_plots_say_what_they_show(command, sample):
    command("fuse", sample("mobilenet"), "--equalize", *BOTH)
    assert all("equalizing took the median spread" in page and "try --equalize-activations" in page for page in pages())
    command("fuse", "mobilenet.onnx", "--equalize-activations", *BOTH)
    assert all("try --equalize-activations" not in page for page in pages())


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda n: n.conv(n.Relu(n.bn(n.conv(), gamma=[50, 1, 1, 0.1]))), "Equalizing helped"),
        (lambda n: n.conv(n.Tanh(n.bn(n.conv(), gamma=[50, 1, 1, 0.1]))), "Equalizing did not help"),
    ],
)
def test_the_verdict_says_whether_equalizing_helped(command, save, make, verdict):
    command("fuse", save(build(make)), "--equalize", *BOTH)
    assert all(page.index(verdict) < page.index("Command") for page in pages())


def test_equalizing_that_widens_the_spread_is_not_called_a_help(command, save, monkeypatch):
    result = bnfold.fuse(model := build(lambda n: n.conv(n.Relu(n.bn(n.conv())))), equalize=True)
    wider = Ranges("y", "conv", Span(1, 1, 2), Span(1, 1, 2), equalized=Span(1, 1, 8))
    monkeypatch.setattr("bnfold.fusion.job.fuse", lambda *_: replace(result, ranges=(wider,)))
    command("fuse", save(model), "--equalize", *BOTH)
    assert all("did not help" in page and "lose 2.0 bits" in page for page in pages())


def test_the_equalizing_plot_reads_without_a_pointer_or_colours(command, sample):
    ranges = command("fuse", sample("mobilenet"), "--equalize", "--json", *BOTH).json["ranges"]
    plot = plots()[-1]
    widest = max(ranges, key=lambda layer: layer["folded"]["largest"] / layer["folded"]["median"])
    assert any(widest["node"] in text for text in re.findall(r'class="callout".*?>(.*?)<', plot))
    assert len(re.findall(r">[\d.]+x</text>", plot)) >= 4
    assert len(set(re.findall(r"<rect [^>]*(width=[^>]*)><title>", plot))) == 3


def test_one_wrong_layer_is_one_row_and_one_marker(command, save):
    model = dense_net(blocks=2, layers=5)
    wrong = fused(model)
    weights = next(node.input[1] for node in wrong.graph.node if node.name == "transition_0")
    result = command("verify", save(model), save(scaled(wrong, weights, 1, 1.1), "wrong.onnx"), "--json", *BOTH).json
    failed = [change for change in result["pairs"][0]["changes"] if not change["passed"]]
    assert len(failed) >= 5 and {change["node"] for change in failed} == {"transition_0"}
    assert (
        re.search(r'<g class="bad".*?</g>', plots()[0].partition('class="plot"')[2], re.DOTALL)[0].count("<rect") == 1
    )
    for page in pages():
        assert "because of 1 node: transition_0" in page and f"and {len(failed) - 1} more" in page
        assert len(re.findall(r"transition_0\s*Conv\s*differs", page)) == 1
    assert all(change["tensor"] in pages()[1] for change in failed)


def compared(command, sample, monkeypatch, **fields):
    monkeypatch.setattr("bnfold.comparison.job.compare", lambda *_, **__: replace(QUANTIZED.comparison, **fields))
    return command("compare", sample(), "resnet.onnx", "-v", *BOTH)


def test_the_signal_plot_has_every_layer_and_no_negative_loss(command, sample, monkeypatch):
    layers = [LayerCloseness(f"t{at}", f"n{at}", 20 + at % 7, 3.5 - at / 100, at, f"t{at}") for at in range(701)]
    layers[-1] = replace(layers[-1], snr_db=140)
    ran = compared(command, sample, monkeypatch, layers=tuple(layers))
    (plot,) = plots()
    assert sorted(re.findall(r"<title>(n\d+) ", plot)) == sorted(layer.node for layer in layers)
    assert not any("-3.5" in text for text in (ran.out, words(plot), *pages())) and "nothing at `n700`" in ran.out
    # The layer in float doesn't squeeze the others into a corner.
    assert max(map(int, re.findall(r">(\d+) dB</text>", plot))) < 30


def test_the_outputs_that_fail_a_gate_are_marked(command, sample, monkeypatch):
    outputs = (
        OutputCloseness("fine", 30, 1, None),
        OutputCloseness("noisy", 10, 0.9, None),
        OutputCloseness("joined", 30, 1, None, (PartCloseness(1, 4, 8, 5), PartCloseness(1, 0, 4, 31))),
    )

    def marked():
        return [words(cell) for cell in re.findall(r'<tr class="failed">(.*?)</td>', html_source(), re.DOTALL)]

    compared(command, sample, monkeypatch, outputs=outputs)
    assert [name.strip() for name in marked()] == ["joined[:, 4:8]", "noisy"]
    assert all(page.count("under --min-snr 20") == 2 and "Top class" not in page for page in pages())
    classes = (OutputCloseness("agrees", 30, 1, 0.99), OutputCloseness("disagrees", 30, 1, 0.5), *outputs)
    compared(command, sample, monkeypatch, outputs=classes, gates=(Gate("--min-agreement", 0.9, False),))
    assert [name.strip() for name in marked()] == ["disagrees"] and all("Top class" in page for page in pages())


def test_equalizing_that_leaves_the_median_spread_is_not_called_a_help(command, save, monkeypatch):
    result = bnfold.fuse(model := build(lambda n: n.conv(n.Relu(n.bn(n.conv())))), equalize=True)
    narrowed = Ranges("y", "conv", Span(1, 1, 16), Span(1, 1, 16), equalized=Span(1, 1, 2))
    others = [Ranges(name, name, Span(1, 1, 2), Span(1, 1, 2)) for name in "ab"]
    monkeypatch.setattr("bnfold.fusion.job.fuse", lambda *_: replace(result, ranges=(narrowed, *others)))
    command("fuse", save(model), "--equalize", *BOTH)
    for page in pages():
        assert "helped" not in page and "median spread 2.0x -> 2.0x" in page and "gain 3.0 bits" in page


def test_a_low_layer_that_loses_nothing_is_explained(command, save):
    def clipped(least):
        return build(lambda n: n.conv(n.Relu(n.Max(n.conv(), np.float32(least), name="cut"))))

    ran = command("compare", save(clipped(-100)), save(clipped(-0.1), "other.onnx"), "-v", *BOTH)
    assert re.search(r"nothing at `cut`, leaving [\d.]+ dB \(equal after its activation", ran.out)
    assert re.search(r"cut [^<]*loses nothing, leaving [\d.]+ dB \(equal after its activation", plots()[0])
    assert all("After its activation" in page and "its activation removes the noise" in page for page in pages())


def test_a_name_that_starts_a_line_opens_no_markdown_block(command, sample, monkeypatch):
    names = ["first", "> a|b", "- a|b", "1. a|b"]
    compared(command, sample, monkeypatch, outputs=tuple(OutputCloseness(name, 30, 1, None) for name in names))
    assert all(f"{name}: 30.0 dB" in pages()[0] for name in names)
