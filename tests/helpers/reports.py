"""Reads the reports that a command wrote, and has results made by hand."""

import html
import re
from pathlib import Path

from markdown_it import MarkdownIt

from bnfold.results import CompareResult, Gate, LatencyRatio, OutputCloseness, QuantizeResult, Sensitivity, TradeOff

BOTH = ("--report", "r.md", "--report=r.HTML")
QUANTIZED = QuantizeResult(
    "ok",
    "24.5 dB with 93% of the multiply-adds in int8, on 16 held-out samples",
    CompareResult(
        "ok", "", (OutputCloseness("y", 24.5, 0.998, None),), samples=16, gates=(Gate("--min-snr", 20, True),)
    ),
    int8_share=0.93,
    high_precision=(Sensitivity("stem_out", "stem", "activation", 0.61), Sensitivity("x", "stem", "activation", 0)),
    nodes_to_exclude=("stem",),
    calibration_samples=48,
    judged_in="a default onnxruntime session",
    latency=LatencyRatio(20, 8, 0.4),
    uncertainty_db=1.3,
    trade_offs=(TradeOff(0, 1, 9.1), TradeOff(2, 0.93, 23.2, chosen=True), TradeOff(9, 0.6, 31)),
    bytes_before=4000,
    bytes_after=1100,
    output=Path("resnet.int8.onnx"),
)


def markdown(name="r.md"):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path(name).read_text(encoding="utf-8"))


def html_source():
    return Path("r.HTML").read_text(encoding="utf-8")


def words(page):
    """What a reader sees."""
    return html.unescape(re.sub(r"<style>.*</style>|<script>.*</script>|<[^>]*>", "", page, flags=re.DOTALL))


def pages():
    return words(markdown()), words(html_source())
