"""Bad input gets exit 2 and one line that names the cause, and nothing is written."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper

import bnfold
from tests.helpers.nets import ROOT, Net, build


@pytest.fixture
def refused(command, tmp_path):
    def check(path, said):
        before = sorted(tmp_path.rglob("*"))
        for words in (["fuse", path], ["inspect", path]):
            ran = command(*words)
            assert (ran.code, ran.out, len(ran.err.splitlines())) == (2, "", 1)
            assert said in ran.err
        assert sorted(tmp_path.rglob("*")) == before

    return check


def checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


RESNET = (ROOT / "sample_models/resnet.onnx").read_bytes()
CONTENTS = {
    "is empty": b"",
    "truncated": RESNET[:100_000],
    "truncated or damaged": RESNET[:-4],
    "not an ONNX model": b"weights,bias\n1,2\n",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "zip archive, such as a PyTorch": checkpoint(),
    "pickle, such as a PyTorch": pickle.dumps({"weight": 1}, 2),
    "web page": b"<!DOCTYPE html><html></html>",
    "UTF-8": RESNET.replace(b"logits", b"log\xffts"),
}


@pytest.mark.parametrize("said", CONTENTS)
def test_files_that_are_no_model(refused, tmp_path, said):
    (tmp_path / "model.onnx").write_bytes(CONTENTS[said])
    refused("model.onnx", said)


def test_paths_that_are_no_file(refused):
    refused("absent.onnx", "does not exist")
    refused(".", "is a folder")


def cyclic(model):
    model.graph.node[0].input[0] = model.graph.node[1].output[0]


def nested_ifs(depth):
    def nest(model):
        graph = model.graph
        for _ in range(depth):
            graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "innermost"

    return nest


def functions(calls, count):
    """Function i calls the functions `calls(i)`."""

    def define(model):
        for number in range(count):
            body = [
                helper.make_node(f"F{callee}", ["x"], [f"y{i}"], domain="local")
                for i, callee in enumerate(calls(number))
            ]
            model.functions.append(helper.make_function("local", f"F{number}", ["x"], ["y0"], body, model.opset_import))
        model.graph.node.add(op_type="F0", domain="local", input=["x1"], output=["called"])

    return define


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (cyclic, "cycle"),
        (lambda model: model.graph.node.append(model.graph.node[0]), "two nodes produce"),
        (lambda model: model.graph.node[1].input.pop(), "lacks an input"),
        (lambda model: model.graph.initializer[0].dims.append(10**12), "but holds 64 bytes"),
        (lambda model: model.graph.initializer[0].ClearField("raw_data"), "but holds 0 values"),
        (lambda model: model.graph.node[1].ClearField("output"), "has no output"),
        (lambda model: model.graph.node[0].attribute.append(helper.make_attribute("group", "1")), "wrong type"),
        (nested_ifs(31), "more than 30 deep"),
        (functions(lambda i: [i + 1], 2000), "more than 30 deep"),
        (functions(lambda i: [1 - i], 2), "recursive"),
        (functions(lambda i: [i + 1] * 4, 20), "expand to over"),
    ],
)
def test_damaged_graphs(refused, tmp_path, damage, said):
    model = build(lambda n: n.bn(n.conv()))
    damage(model)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    refused("model.onnx", said)


def test_nesting_past_protobufs_own_limit(refused, tmp_path):
    model = build(lambda n: n.conv())
    nested_ifs(60)(model)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(DecodeError) as raised:
        onnx.load("model.onnx")
    # Older releases of protobuf don't say what is wrong.
    refused("model.onnx", "more than 30 deep" if "MaxDepth" in str(raised.value) else "damaged")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.bn(n.conv(), 3),
        lambda n: n.bn(n.Relu(n.conv()), 1),
        lambda n: n.bn(n.conv(), mean=n.const(np.zeros(5, np.float32))),
    ],
)
def test_parameters_of_the_wrong_length(refused, save, make):
    refused(save(build(make)), "for 4 channels")


def external(save, **entries):
    net = Net()
    path = save(net.model(net.bn(net.padded_conv())), "inside/model.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ({"location": "absent.data"}, "is missing"),
        ({"location": "../inside/model.onnx.data"}, "outside the model's folder"),
        ({"location": "..\\model.onnx.data"}, "outside the model's folder"),
        ({"offset": "100000"}, "too short"),
        ({"offset": "-1"}, "invalid offset"),
        ({"length": "many"}, "invalid offset or length"),
        ({"length": str(10**15)}, "too short"),
        ({"length": "8"}, "but holds 8 bytes"),
    ],
)
def test_bad_external_data(refused, save, entries, said):
    refused(external(save, **entries), said)


def test_external_data_by_absolute_path(refused, save, tmp_path):
    (tmp_path / "private").write_bytes(bytes(1000))
    refused(external(save, location=str(tmp_path / "private")), "outside the model's folder")


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_external_data_behind_a_link_that_leaves_the_folder(refused, save, tmp_path):
    path = external(save, location="link")
    (tmp_path / "private").write_bytes(bytes(1000))
    path.with_name("link").symlink_to(tmp_path / "private")
    refused(path, "outside the model's folder")


@pytest.mark.parametrize("flag", ["--pixels=unit", "--mean=0.5", "--std=2", "--bgr", "--resize=crop"])
@pytest.mark.parametrize("name", ["fuse", "verify", "compare", "quantize", "bench"])
def test_a_flag_for_pictures_needs_inputs(command, sample, name, flag):
    ran = command(name, sample(), flag)
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (2, "", 1)
    assert f"no pictures to apply {flag.partition('=')[0]} to; name some with --inputs" in ran.err


def test_a_keyword_for_pictures_needs_inputs(sample, tmp_path):
    for function in (bnfold.fuse, bnfold.verify, bnfold.compare, bnfold.quantize):
        with pytest.raises(bnfold.InputError, match="no pictures to apply --pixels and --bgr to"):
            function(sample(), pixels="unit", bgr=True)
    assert bnfold.fuse(sample(), inputs=tmp_path, pixels="unit", verify=False).output
