"""`stepwell quantize`: its files, its profile and its errors; and `--check` on what it writes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from support.models import graph

HERE = Path(__file__).parent
MODEL, OLD_PROFILE = HERE / "dense.onnxtxt", HERE / "profile-version-1.json"
ROWS = np.float32([[[1, 2, -1, 0.5]], [[-2, 0, 3, 1]], [[0.25, -1, 1, 2]]])


@pytest.fixture
def quantize(command, tmp_path):
    (tmp_path / "data/more").mkdir(parents=True)
    np.save("data/a.npy", ROWS[0])
    np.savez("data/b.npz", x=ROWS[1])
    np.savez("data/more/c.npz", ROWS[2].astype(">f4"))
    for stray in "data/._a.npy", "data/notes.txt":
        Path(stray).write_text("not a sample")
    return lambda line, *more, **options: command(f"quantize {line}", *more, MODEL, **options)


def test_a_saved_profile_gives_the_same_model(quantize):
    report = json.loads(quantize("--calibration data -o a.onnx --json"))
    assert report["samples"] == 3 and report["output_snr"]["y"] > 30
    assert [layer["name"] for layer in report["layers"]] == ["first", "second"]
    assert "of 3 samples" in quantize("--profile a.profile.json -o b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_a_profile_may_be_reformatted_but_not_changed(quantize):
    onnx.save_tensor(onnx.numpy_helper.from_array(ROWS[0]), "data/input_0.pb")
    assert "from 4 samples" in quantize("--calibration data -o a.onnx")
    content = json.loads((path := Path("a.profile.json")).read_text())
    path.write_text(json.dumps(content, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    quantize("--profile a.profile.json -o b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    content["tensors"]["x"]["high"] /= 2
    path.write_text(json.dumps(content))
    assert "is damaged" in quantize("--profile a.profile.json -o b.onnx", status=2)


def test_means_that_do_not_suit_a_layer_are_refused():
    case = graph("float[1,4] x, float[4,3] w_a, float[3] w_b", "y = Gemm (x, w_a, w_b)")
    profile = stepwell.quantize(case.model, [case.feeds]).profile
    profile.means["x"] = np.zeros(1)
    with pytest.raises(stepwell.UsageError, match="means do not suit"):
        stepwell.quantize(case.model, profile=profile)


@pytest.mark.parametrize("batch", ["1", "N"])
def test_an_invalid_model_is_refused_before_it_is_rewritten(batch):
    text = MODEL.read_text().replace("MatMul (x, a)", "MatMul ()").replace("[1,4]", f"[{batch},4]")
    with pytest.raises(stepwell.ModelError, match=r"node 'first'.*input size 0"):
        stepwell.quantize(onnx.parser.parse_model(text), ROWS)


def test_a_version_1_profile_opens():
    model = stepwell.quantize(MODEL, profile=OLD_PROFILE, method="percentile").model
    values = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    assert (values["x_scale"], values["x_zero_point"]) == (np.float32(5 / 255), 102)
    assert (values["r_scale"], values["r_zero_point"]) == (np.float32(11 / 255), 0)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (ROWS[0] * np.nan, "input 'x' holds NaN"),
        (ROWS[0] * np.inf, "tensor 'x' reaches NaN or infinity"),
        (ROWS[0, 0], "input 'x' has shape [4], but the model takes [1, 4]"),
        (ROWS[0].astype(float), "input 'x' has type float64"),
    ],
)
def test_a_bad_sample_is_named_and_the_old_model_stays(quantize, sample, message):
    np.save("data/bad.npy", sample)
    Path("a.onnx").write_text("old")
    assert f"data/bad.npy: {message}" in quantize("--calibration data -o a.onnx", status=2)
    assert Path("a.onnx").read_text() == "old"
    with pytest.raises(stepwell.InputError, match=r"^sample 2: "):
        stepwell.quantize(MODEL, [ROWS[0], sample])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-o a.onnx", "there are no samples"),
        ("-o a.onnx --calibration empty", "empty holds no samples"),
        ("-o a.onnx --calibration absent", "cannot read absent"),
        ("-o data/a.npy --calibration data", "would overwrite an input"),
        ("-o a.onnx --calibration data --save-profile a.onnx", "overwrite each other"),
        ("-o a.onnx --calibration data --percentile 0.999", "above 50"),
        ("-o a.onnx --calibration data --method entropy --percentile 99", "takes no percentile"),
        ("-o a.onnx --profile data/a.npy", "is not a calibration profile"),
        ("-o a.onnx --profile newer.json", "version 2 profile"),
        ("-o a.onnx --profile newer.json --keep-worst 1", "Give calibration data"),
    ],
)
def test_bad_usage(quantize, line, message):
    Path("empty").mkdir()
    Path("newer.json").write_text(json.dumps(json.loads(OLD_PROFILE.read_text()) | {"version": 2}))
    assert message in quantize(line, status=2)
    assert not Path("a.onnx").exists()


def test_no_samples_and_a_profile_of_other_weights():
    with pytest.raises(stepwell.InputError, match="no samples"):
        stepwell.quantize(MODEL, iter([]))
    retrained = onnx.parser.parse_model(MODEL.read_text().replace("0.125", "0.126"))
    with pytest.raises(stepwell.UsageError, match="made for another model"):
        stepwell.quantize(retrained, profile=OLD_PROFILE)


ROUNDED = """s = Constant <value = float {0.05}> ()
    z = Constant <value = uint8 {128}> ()
    q = QuantizeLinear (x, s, z)
    y = DequantizeLinear (q, s, z)"""


def test_check_and_blame_accept_a_tie_that_falls_the_other_way(command):
    # The terms add up to just over a tie, which a float32 sum that starts with 1.0 never leaves.
    weights = np.float32([[1], *[[2.0**-25]] * 15])
    case = graph(
        "float[1,16] input, float[16,1] w_a",
        "x = MatMul (input, w_a)\n" + ROUNDED.replace("0.05", "2"),
    )
    case.model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w_a"))
    onnx.save(case.model, "tie.onnx")
    np.save("ones.npy", np.ones((1, 16), np.float32))
    report = command("run tie.onnx --input ones.npy --check -O0")
    assert "check passed" in report and "1 of 1 integers differ, by one step" in report
    assert "the outputs agree" in command("blame tie.onnx --input ones.npy -O0")


def test_the_references_sums_do_not_saturate(command):
    text = """<ir_version: 10, opset_import: ["" : 19]>
    g (uint8[4,2] x) => (int32[4,2] y) <int8[2,2] w = {127, -128, 127, -128}> {
        y = MatMulInteger (x, w)
    }"""
    Path("large.onnxtxt").write_text(text)
    np.save("x.npy", np.full((4, 2), 255, np.uint8))
    assert "passed against ONNX Runtime" in command("run large.onnxtxt --input x.npy --check")
