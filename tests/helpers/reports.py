"""Reads the reports that a command wrote, and has models and results to report on."""

import html
import re
from pathlib import Path

from markdown_it import MarkdownIt

from bnfold.comparison.result import CompareResult, Gate, Sensitivity
from bnfold.measuring.result import OutputCloseness
from bnfold.quantization.result import LatencyRatio, QuantizeResult, TradeOff
from tests.helpers.nets import build

BOTH = ("--report", "r.md", "--report=r.HTML")
HOSTILE = [
    "<script>document.title = 'ran'</script>",
    '"><img src=x onerror="document.title = \'ran\'">',
    "</code></li></table><h6>x",
    "a | b\n# c ![d](https://example.com/d) *e* &amp; $f$ @g www.example.com",
    "`<b>`{{ 7 * 7 }} \\",
    "_one_ **two**",
    "</title></svg><h6> --flag 1 {0}",
]
QUANTIZED = QuantizeResult(
    "ok",
    "24.5 dB with 93% of the multiply-adds in int8, on 16 test samples",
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


def with_hostile_names():
    """A model that uses each HOSTILE name for a kept normalization, its obstacle, a layer and a tensor."""

    def make(n):
        return [n.bn(n.Relu(n.bn(n.conv(name=f"{name} 1")), name=f"{name} 2"), name=name) for name in HOSTILE]

    model = build(make)
    for name, value in zip(HOSTILE, model.graph.output, strict=True):
        next(node for node in model.graph.node if node.output[0] == value.name).output[0] = value.name = f"{name} 3"
    return model


def dense_net(blocks, layers):
    """A DenseNet-like model. Each layer reads all earlier ones, and has one normalization that folds and one not."""

    def make(n):
        x, count = n.opaque(), 0
        for block in range(blocks):
            features = [x]
            for layer in range(layers):
                width, path = 4 * len(features), f"/features/denseblock{block}/denselayer{layer}"
                x = n.Concat(*features, axis=1)
                x = n.Relu(n.bn(x, width, name=f"{path}/norm1/BatchNormalization"))
                x = n.bn(n.conv(x, (width, 4), name=f"Conv_{count}"), name=f"{path}/norm2/BatchNormalization")
                features.append(n.Tanh(x))
                count += 1
            x = n.Relu(n.bn(n.Concat(*features, axis=1), 4 * len(features)))
            x = n.conv(x, (4 * len(features), 4), name=f"transition_{block}")
        return x

    return build(make)


def markdown(name="r.md"):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path(name).read_text(encoding="utf-8"))


def html_source():
    return Path("r.HTML").read_text(encoding="utf-8")


def words(page):
    """Returns the visible text of an HTML page."""
    return html.unescape(re.sub(r"<style>.*</style>|<script>.*</script>|<[^>]*>", "", page, flags=re.DOTALL))


def pages():
    return words(markdown()), words(html_source())
