import pytest
import torch
from torch import nn

from dicom_ai import DicomAiError, score
from dicom_ai.models.bundle import get_models_directory, install_bundle
from dicom_ai.models.installing import import_model
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.phantom import make_study
from tests.commands import run_dicom_ai
from tests.models.onnx.exports import Network, StochasticDepth, export_network
from tests.models.onnx.graphs import GRAPH, write_onnx

pytest.importorskip("dicom_ai.models.onnx.model")

TORCHSCRIPT = {"dynamo": False, "training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
TRUE, FALSE = (f"Constant <value = bool {{{value}}}> ()" for value in (1, 0))
IF_NOISE = """pooled = If (flag) <
    then_branch = noisy () => (float[] a) { noise = RandomNormalLike <scale = 1e-20> (raw)  a = Add(raw, noise) },
    else_branch = plain () => (float[] b) { b = Identity(raw) }>"""
DROPOUT_FUNCTION = """
<domain: "local", opset_import: ["" : 17]>
drop (x, flag) => (y) { ratio = Constant <value_float = 1e-9> ()  y = Dropout(x, ratio, flag) }"""


def write_graph(directory, nodes, functions=""):
    """Write the test model with `nodes`, which compute `pooled` from `raw`, after its pooling layer."""
    nodes, functions = (text.replace("{", "{{").replace("}", "}}") for text in (nodes, functions))
    graph = GRAPH.replace("pooled = ", "raw = ").replace("saliency = ", f"{nodes}\nsaliency = ")
    return write_onnx(directory, graph=graph.replace('"" : 17', '"" : 17, "local" : 1') + functions)


def run_import(capsys, directory, name="mine"):
    return run_dicom_ai(capsys, "models", "import", directory, "--name", name)


def create_batch_norm():
    layer = nn.BatchNorm2d(2)
    layer.running_mean.fill_(0.5)
    layer.running_var.fill_(4)
    return layer


@pytest.mark.parametrize(
    ("layer", "export_options"),
    [(nn.Dropout(0.2), {}), (nn.Dropout(1e-9), TORCHSCRIPT), (nn.Dropout2d(0.2), {}), (StochasticDepth(), {})],
)
def test_import_refuses_random_layer_only_in_training_mode(tmp_path, capsys, layer, export_options):
    outcome = run_import(capsys, export_network(tmp_path / "train", Network(layer).train(), **export_options))
    assert outcome.code == 1 and "not deterministic" in outcome.text and "eval()" in outcome.text
    assert not get_models_directory().exists()
    assert run_import(capsys, export_network(tmp_path / "eval", Network(layer).eval(), **export_options)).code == 0


@pytest.mark.parametrize("opset", [13, 17])
def test_import_refuses_batch_norm_in_training_mode(tmp_path, capsys, opset):
    network = Network(create_batch_norm(), nn.ELU()).train()
    outcome = run_import(capsys, export_network(tmp_path, network, opset_version=opset, **TORCHSCRIPT))
    assert outcome.code == 1 and "BatchNormalization" in outcome.text and "training mode" in outcome.text


def test_default_exporter_batch_norm_scores_equally_in_both_modes(tmp_path, capsys):
    """This exporter writes a training-mode batch norm with its running statistics, so there is nothing to refuse."""
    network = Network(create_batch_norm(), nn.ELU())
    assert run_import(capsys, export_network(tmp_path / "eval", network.eval()), "eval").code == 0
    assert run_import(capsys, export_network(tmp_path / "train", network.train()), "train").code == 0
    expected, actual = score(make_study(0).datasets, ["eval", "train"])
    assert actual["malignant"] == pytest.approx(expected["malignant"], abs=2e-6)


@pytest.mark.parametrize("export_options", [{}, {"dynamo": False}])
def test_import_accepts_batch_norm_without_running_statistics(tmp_path, capsys, export_options):
    batch_norm = nn.BatchNorm2d(2, track_running_stats=False)
    nn.init.constant_(batch_norm.bias, -1)  # so that the logit is outside 0 to 1
    outcome = run_import(capsys, export_network(tmp_path, Network(batch_norm, nn.ELU()).eval(), **export_options))
    assert outcome.code == 0, outcome.text


@pytest.mark.parametrize(
    "nodes",
    [
        """random = RandomUniformLike(raw)  keep = Constant <value_float = 0.5> ()  is_kept = Less(random, keep)
        mask = Cast <to = 1> (is_kept)  branch = Mul(raw, mask)  pooled = Sum(raw, branch)""",
        "noise = RandomNormal <shape = [1], seed = 1.0> ()  pooled = Add(raw, noise)",
        f"flag = {TRUE}  {IF_NOISE}",
        # No phantom takes this branch.
        f"peak = ReduceMax <keepdims = 0> (raw)  limit = Constant <value_float = 1e9> ()  flag = Greater(peak, limit) "
        f"{IF_NOISE}",
        f"""count = Constant <value_int = 2> ()  flag = {TRUE}
        pooled = Loop (count, flag, raw) <body = step (int64 i, bool c, float[] x) => (bool d, float[] y) {{
            d = Identity(c)  y = Dropout(x, "", flag) }}>""",
        f"flag = {TRUE}  pooled = local.drop(raw, flag)",
    ],
    ids=["stochastic depth", "seeded", "constant branch", "computed branch", "loop", "function"],
)
def test_import_refuses_random_operator_at_any_depth(tmp_path, capsys, nodes):
    outcome = run_import(capsys, write_graph(tmp_path, nodes, DROPOUT_FUNCTION))
    assert outcome.code == 1 and "not deterministic" in outcome.text, outcome.text


@pytest.mark.parametrize(
    "nodes",
    [
        "pooled = Dropout(raw)",
        f"flag = {TRUE}  ratio = Constant <value_float = 0.0> ()  pooled = Dropout(raw, ratio, flag)",
        f"flag = {FALSE}  {IF_NOISE}",
        f"flag = {FALSE}  pooled = local.drop(raw, flag)",
        "unused = RandomUniformLike(raw)  pooled = Identity(raw)",
    ],
    ids=["default mode", "zero ratio", "disabled branch", "function", "unused"],
)
def test_import_accepts_random_operator_that_cannot_affect_outputs(tmp_path, capsys, nodes):
    outcome = run_import(capsys, write_graph(tmp_path, nodes, DROPOUT_FUNCTION))
    assert outcome.code == 0, outcome.text


def test_installed_random_model_is_listed_but_does_not_score(tmp_path, capsys):
    manifest = import_model(ImportRequest(write_onnx(tmp_path / "valid"), "valid")).bundle.manifest
    graph_path = write_graph(tmp_path / "random", f"flag = {TRUE}  {IF_NOISE}") / "spots.onnx"
    install_bundle(manifest.model_copy(update={"name": "legacy"}), graph_path.read_bytes())
    assert "legacy" in run_dicom_ai(capsys, "models", "list").text
    with pytest.raises(DicomAiError, match=r"not deterministic.*import it again"):
        score(make_study(0).datasets, "legacy")
