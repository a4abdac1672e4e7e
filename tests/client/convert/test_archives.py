"""Files that are, or only look like, a `.pt2`."""

import json
import pickle
import subprocess
import sys
import zipfile
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from hypothesis import given
from torch import nn
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor

from graphmill.convert import convert
from graphmill_models import limits
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs
from tests.exported import Function
from tests.mutations import damaged_bytes, damaged_json, seeded

PROGRAM = "model/models/model.json"
WEIGHTS = "model/data/weights/model_weights_config.json"


def forward(m, x):
    with torch.no_grad():
        y = m.fc(x) if x.shape[0] % 2 == 0 else x
    return {"top": y.topk(2).values, "sign": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.pt2"
    model = Function(forward, fc=nn.Linear(4, 4))
    program = torch.export.export(model, (torch.ones(4, 4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, path)
    return path


def document(archive, member):
    with zipfile.ZipFile(archive) as source:
        return json.loads(source.read(member))


def rewritten(archive, changes, compression=zipfile.ZIP_STORED):
    path = archive.with_name("changed.pt2")
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w", compression) as target:
        for name, data in ({n: source.read(n) for n in source.namelist()} | changes).items():
            target.writestr(name, data if isinstance(data, bytes) else json.dumps(data))
    return path


def refusal(path):
    with pytest.raises(InvalidGraph) as raised:
        read_all(path)
    return str(raised.value)


def read_all(path):
    converted = convert(path)
    for variable in converted.graph.variables:
        assert len(converted.weights[variable.name]()) == variable.nbytes


def test_a_file_is_converted_without_torch(archive):
    script = (
        "import sys; from graphmill.convert import convert\n"
        "from graphmill_models.graph import graphs\n"
        "converted = convert(sys.argv[1]); [read() for read in converted.weights.values()]\n"
        "assert 'torch' not in sys.modules; sys.stdout.buffer.write(graphs.encode(converted.graph))"
    )
    run = subprocess.run([sys.executable, "-c", script, archive], capture_output=True, check=True)
    assert run.stdout == graphs.encode(convert(archive).graph)
    assert b"test_archives" not in run.stdout


def test_a_recompressed_archive_gives_the_same_graph(archive):
    assert convert(rewritten(archive, {}, zipfile.ZIP_DEFLATED)).graph == convert(archive).graph


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(archive, tmp_path, kept):
    data = archive.read_bytes()
    (tmp_path / "cut.pt2").write_bytes(data[: int(len(data) * kept)])
    message = refusal(tmp_path / "cut.pt2")
    assert "cut.pt2 is truncated" in message
    assert "save it again with torch.export.save" in message


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("save", "what"),
    [
        (lambda m, path: torch.save(m.state_dict(), path), "a torch.save checkpoint"),
        (lambda m, path: torch.save(m, path, _use_new_zipfile_serialization=False), "a pickle"),
        (lambda m, path: torch.jit.script(m).save(str(path)), "a TorchScript file"),
        (lambda m, path: safetensors.torch.save_model(m, str(path)), "a safetensors file"),
        (lambda m, path: path.write_text("a,b\n1,2\n"), "not a .pt2 archive"),
        (lambda m, path: zipfile.ZipFile(path, "w").close(), "a zip, but not a .pt2"),
    ],
)
def test_another_kind_of_file_is_named_and_the_way_to_export_is_shown(tmp_path, save, what):
    save(nn.Linear(2, 2), tmp_path / "model.pt2")
    message = refusal(tmp_path / "model.pt2")
    assert f"model.pt2 is {what}" in message
    assert "torch.export.save(torch.export.export(" in message


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing.pt2")
    assert "hf:NAME" in refusal(tmp_path)


def test_a_tensor_subclass_is_refused_in_memory_and_as_the_pickle_that_torch_saves(tmp_path):
    model = Function(lambda m, x: x + 1, {"pair": TwoTensor(torch.ones(2), torch.ones(2))})
    program = torch.export.export(model, (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    assert "'pair' is a TwoTensor; expected a plain tensor" in refusal(program)
    message = refusal(tmp_path / "model.pt2")
    assert "holds 'pair' as a pickle" in message
    assert "replace it with a plain tensor" in message


def test_the_pickled_example_that_every_archive_holds_is_never_loaded(archive, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    read_all(rewritten(archive, {"model/data/sample_inputs/model.pt": pickle.dumps(Marker())}))
    assert not (tmp_path / "loaded").exists()


def test_a_guard_that_is_not_arithmetic_is_refused_and_never_run(archive, tmp_path):
    program = document(archive, PROGRAM)
    program["guards_code"] = [f"open({str(tmp_path / 'ran')!r}, 'w')"]
    assert "cannot check" in refusal(rewritten(archive, {PROGRAM: program}))
    assert not (tmp_path / "ran").exists()


def test_an_operator_that_reads_files_is_refused_by_name(archive):
    text = json.dumps(document(archive, PROGRAM)).replace("aten.linear", "aten.from_file")
    message = refusal(rewritten(archive, {PROGRAM: text.encode()}))
    assert "layer 'fc' uses the operator aten.from_file.default" in message
    assert "pass its result as an input" in message


@pytest.mark.parametrize(
    ("major", "advice"), [(7, "torch 2.11 or later"), (9, "Upgrade Graphmill")]
)
def test_another_export_schema_is_refused(archive, major, advice):
    assert advice in refusal(rewritten(archive, {PROGRAM: {"schema_version": {"major": major}}}))


def test_a_flipped_bit_in_a_weight_is_noticed(archive, tmp_path):
    weight = bytes(convert(archive).weights["fc.weight"]())
    flipped = bytes([weight[0] ^ 1]) + weight[1:]
    (tmp_path / "model.pt2").write_bytes(archive.read_bytes().replace(weight, flipped))
    assert "is damaged" in refusal(tmp_path / "model.pt2")


@pytest.mark.parametrize(
    ("sizes", "strides", "message"),
    [
        ([4, 5], [5, 1], "lies outside"),
        ([4, 4], [-4, 1], "lies outside"),
        ([2**30], [0], "expands"),
    ],
)
def test_a_weight_cannot_be_larger_than_what_is_stored(archive, sizes, strides, message):
    weights = document(archive, WEIGHTS)
    weights["config"]["fc.weight"]["tensor_meta"] |= {
        "sizes": [{"as_int": size} for size in sizes],
        "strides": [{"as_int": stride} for stride in strides],
    }
    assert message in refusal(rewritten(archive, {WEIGHTS: weights}))


def test_an_archive_that_expands_too_far_is_refused(archive):
    path = rewritten(archive, {"model/extra/zeros": bytes(65 * limits.MIB)}, zipfile.ZIP_DEFLATED)
    assert "more than 200 times its size" in refusal(path)


@pytest.mark.slow
@pytest.mark.parametrize(("member", "examples"), [(PROGRAM, 400), (WEIGHTS, 100)])
def test_any_damage_to_the_json_gives_a_graph_or_a_refusal(archive, member, examples):
    @seeded(examples)
    @given(damaged_json(document(archive, member)))
    def check(damaged):
        with suppress(InvalidGraph):
            read_all(rewritten(archive, {member: damaged}))

    check()


def test_any_damage_to_the_bytes_gives_a_graph_or_a_refusal(archive, tmp_path):
    @seeded(300)
    @given(damaged_bytes(rewritten(archive, {}, zipfile.ZIP_DEFLATED).read_bytes()))
    def check(damaged):
        (tmp_path / "model.pt2").write_bytes(damaged)
        with suppress(InvalidGraph):
            read_all(tmp_path / "model.pt2")

    check()
