"""One real Inductor compile, shared by every test here that needs its result."""

import platform
import shutil
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import psutil
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import cpp_extension

from graphmill.convert import convert
from graphmill_worker.builds.artefacts import CompileRequest, strides_of
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.builds.tiers import Tiers
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.inductor import adjustments
from graphmill_worker.inductor.convolutions import fuse_convolutions
from graphmill_worker.inductor.packages import _arguments, _trace
from tests.exported import Built, Function
from tests.services import require, wait_until
from tests.worker.hardware import DEVICES, make_device
from tests.worker.harness import exported
from tests.worker.packed import add_packed, arguments, build_of
from tests.worker.packed import session as session


class Model(nn.Module):
    """A residual block that writes its input, and masked attention over looked-up tokens."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.norm, self.table = nn.BatchNorm2d(4), nn.Embedding(10, 4)
        self.scale, self.query = nn.LayerNorm(4), nn.Linear(4, 4)
        for statistic in (self.norm.running_mean, self.norm.running_var, self.norm.weight.data):
            statistic.uniform_(0.5, 2)

    def forward(self, image, ids):
        hidden = self.norm(self.wide(image.mul_(2))).relu_()
        words = self.query(self.scale(self.table(ids)))[:, None]
        mask = (ids >= 0)[torch.arange(ids.shape[0])[:, None], torch.arange(ids.shape[1])]
        words = nn.functional.scaled_dot_product_attention(words, words, words, mask[:, None, None])
        return (self.narrow(hidden) + hidden).relu(), words


class Shelf:
    """The fleet's build cache, as a folder."""

    def __init__(self, folder):
        self.folder = folder

    def find_build(self, tenant, key):
        return path if (path := self.folder / f"{tenant}-{key}").exists() else None

    def share_build(self, tenant, key, path):
        shutil.copy(path, self.folder / f"{tenant}-{key}")


class Worker:
    def __init__(self, built, device, shelf, niceness=0):
        self.device, self.compiler = device, Compiler(device, shelf, niceness)
        self.variables = [
            device.copy_in(v.contiguous(memory_format=torch.channels_last) if v.dim() == 4 else v)
            for v in built.variables.values()
        ]
        self.eager, self.eager_calls = build_module(built.graph, device.target), []
        module = build_module(built.graph, device.target)
        module.register_forward_pre_hook(lambda *_: self.eager_calls.append(1))
        options = {"tenant": "t", "precision": None, "mode": "always", "max_batch": None}
        self.room = 0
        """For CUDA graphs, which would replay eager runs unseen, and add to the counters."""
        options["room"] = lambda: self.room
        self.tiers = Tiers(module, self.compiler, graph=built.graph, **options)

    def run(self, rows=3, variables=None):
        """Checks one batch against eager, and says whether compiled code answered it."""
        image, ids = torch.randn(rows, 3, 6, 6), torch.randint(0, 10, (rows, 2 + rows % 7))
        image, ids = self.device.copy_in(image), self.device.copy_in(ids)
        variables, before = variables or self.variables, len(self.eager_calls)
        with torch.no_grad():
            got = self.tiers(variables, [image.clone(), ids])
            torch.testing.assert_close(got, self.eager(*variables, image, ids), atol=1e-4, rtol=0)
        return len(self.eager_calls) == before

    def run_until(self, *counters):
        wait_until(
            lambda: (self.run(), any(self.compiler.counters[name] for name in counters))[1],
            timeout=280,
        )


@pytest.fixture(scope="module")
def built():
    example = torch.randn(2, 3, 6, 6), torch.ones(2, 5, dtype=torch.int64)
    shapes = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    return Built(convert(torch.export.export(Model().eval(), example, dynamic_shapes=shapes)))


@pytest.fixture(scope="module", params=DEVICES)
def compiled(request, built, tmp_path_factory):
    require(shutil.which("g++"), "g++")
    if request.param == "cuda":
        require(cpp_extension.CUDA_HOME, "the CUDA toolkit")
    shelf = Shelf(tmp_path_factory.mktemp("builds"))
    worker = Worker(built, make_device(request.param), shelf)
    worker.run_until("tier_swaps", "tier_rejections", "compile_failures")
    assert worker.compiler.counters == {"compiles": 1, "tier_swaps": 1}, worker.tiers.take_notice()
    yield worker, shelf
    worker.compiler.close()


@pytest.mark.slow
def test_one_compile_serves_every_batch_from_2_to_64_and_any_length(compiled):
    worker, _ = compiled
    assert all(worker.run(rows) for rows in range(2, 65))
    assert worker.compiler.counters["compiles"] == 1


@pytest.mark.slow
def test_compiled_code_sees_new_values_and_leaves_other_strides_to_eager(compiled):
    worker, _ = compiled
    assert worker.run(variables=[variable * 2 for variable in worker.variables])
    assert not worker.run(variables=[variable.contiguous() for variable in worker.variables])


@pytest.mark.slow
@pytest.mark.parametrize("bad_id", [-1, 10])
def test_a_bad_id_gets_eagers_error_from_a_compiled_build(compiled, bad_id):
    worker, _ = compiled
    if worker.device.target.type == "cuda":
        pytest.skip("on a GPU a bad index ends the process, compiled or not")
    image, ids = torch.ones(2, 3, 6, 6), torch.tensor([[1, 2], [3, bad_id]])
    with pytest.raises(IndexError, match="index out of range"):
        worker.tiers(worker.variables, [image, ids])
    assert worker.run()


@pytest.mark.slow
def test_other_threads_run_while_compiled_code_does(compiled, request):
    worker, _ = compiled
    image, ids = torch.ones(64, 3, 6, 6), torch.ones(64, 200, dtype=torch.int64)
    inputs = [worker.device.copy_in(image), worker.device.copy_in(ids)]
    (artefact,) = [variant.artefact for variant in worker.tiers._variants.values()]
    # From here on, this thread gives up the GIL only where it chooses to.
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1000)
    go, heard = threading.Event(), []
    threading.Thread(target=lambda: heard.append(go.wait())).start()
    go.set()
    assert any(artefact._loader.run([*worker.variables, *inputs]) and heard for _ in range(500))


@pytest.mark.slow
def test_a_second_worker_loads_the_shared_build_and_compiles_nothing(compiled, built):
    first, shelf = compiled
    second = Worker(built, first.device, shelf)
    second.run_until("tier_swaps", "tier_rejections", "compiles")
    assert second.compiler.counters == {"build_cache_loads": 1, "tier_swaps": 1}
    assert second.run()


@pytest.mark.slow
def test_a_compiled_build_is_recorded_on_a_device_that_records(compiled, built):
    first, shelf = compiled
    if first.device.recorder is None:
        pytest.skip("only a GPU records runs")
    worker = Worker(built, first.device, shelf)
    worker.run_until("tier_swaps")
    worker.room = 1 << 30
    worker.run_until("cuda_graph_swaps", "cuda_graph_rejections")
    assert worker.run()


@pytest.mark.slow
def test_compiled_code_takes_packed_weights_and_sees_new_values(session, monkeypatch):
    require(shutil.which("g++"), "g++")
    # At its usual priority, other tests would starve the compile.
    monkeypatch.setattr(session.executor._compiler, "_niceness", 0)

    def body(self, x):
        hidden = (self.norm(self.conv(x)) + x).relu().mean(2).reshape(-1, 6, 4)
        hidden = nn.functional.gelu(self.wide(hidden)).sum(1)
        return torch.addmm(self.out.bias, hidden, self.table)

    layers = {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    layers |= {"wide": nn.Linear(4, 6), "out": nn.Linear(1, 2)}
    model, x = (
        Function(body, {"table": torch.randn(6, 2)}, **layers).eval(),
        torch.randn(3, 4, 6, 6),
    )
    session.store.share_build = lambda *_: None
    graph, counters = add_packed(session, exported(model, x), compile="always"), Counter()

    def is_decided():
        graph.run(x)
        counters.update(session.executor.counters())
        return counters.keys() & {"tier_swaps", "tier_rejections", "compile_failures"}

    assert wait_until(is_decided, timeout=280) == {"tier_swaps"}
    assert sum(tensor.is_mkldnn for tensor in arguments(graph)) == 3
    session.assign(**{"norm.running_var": model.norm.running_var.mul_(3)})
    graph.run(x)
    build_of(graph).module.register_forward_pre_hook(lambda *_: pytest.fail("it ran eagerly"))
    x[1, 1, 1, 1] = torch.nan
    torch.testing.assert_close(graph.run(x), model(x), equal_nan=True)


@pytest.mark.slow
def test_a_damaged_shared_build_and_no_cpp_compiler_cost_only_speed(built, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    shelf = Shelf(tmp_path)
    (damaged := tmp_path / "damaged").write_bytes(b"not a package")
    shelf.find_build = lambda *_: damaged
    worker = Worker(built, make_device("cpu"), shelf)
    worker.run()
    notice = wait_until(lambda: worker.run() or worker.tiers.take_notice(), timeout=120)
    assert "No working C++ compiler" in notice
    assert worker.compiler.counters == {"compile_failures": 1}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses oneDNN's x86 kernels")
def test_batch_norms_are_folded_into_onednn_convolutions(built):
    variables = [*built.variables.values()]
    inputs = [torch.randn(3, 3, 6, 6), torch.ones(3, 5, dtype=torch.int64)]
    form = (("float32", (None, 3, 6, 6)), ("int64", (None, None)))
    wanted = CompileRequest(
        built.graph, "cpu", None, 1, strides_of(variables), form, [(3, 3, 6, 6), (3, 5)]
    )
    with torch.no_grad():
        module = _trace(wanted, *_arguments(wanted, ShapeEnv()))
        assert fuse_convolutions(module)
        torch.testing.assert_close(tuple(module(*variables, *inputs)), built(*inputs))
    assert "batch_norm" not in module.code
    assert "aten.convolution" not in module.code


def test_code_that_ignored_the_adjustments_is_refused(tmp_path):
    (source := tmp_path / "wrapper.cpp").write_text("void run() {}")
    with pytest.raises(RuntimeError, match="would hold Python's lock"):
        adjustments.check_generated([str(source)])
    source.write_text(f'{adjustments._GIL_GUARD} CHECK(i < n, "index out of bounds: i < n");')
    with pytest.raises(RuntimeError, match="index that is out of range"):
        adjustments.check_generated([str(source)])


def test_a_division_by_a_tensor_of_integers_is_not_compiled():
    def check(body):
        graph = convert(torch.export.export(Function(body), (torch.ones(2, dtype=int),))).graph
        wanted = CompileRequest(graph, "cpu", None, 1, (), (("int64", (2,)),), [(2,)])
        adjustments.check_traced(_trace(wanted, *_arguments(wanted, ShapeEnv())))

    check(lambda _, x: (x // 2, x % 3, x / x))
    with pytest.raises(RuntimeError, match="division by zero"):
        check(lambda _, x: x // (x - 1))
    with pytest.raises(RuntimeError, match="division by zero"):
        check(lambda _, x: x.div(-1, rounding_mode="trunc"))


@pytest.mark.parametrize(
    "body", [lambda _, x: x // (x.size(0) - 3), lambda _, x: x + 10 % (x.size(0) - 3)]
)
def test_a_build_refuses_the_sizes_that_it_would_divide_by_zero(body):
    example, dynamic = torch.ones(8, dtype=int), ({0: torch.export.Dim.AUTO},)
    graph = convert(torch.export.export(Function(body), (example,), dynamic_shapes=dynamic)).graph
    wanted = CompileRequest(graph, "cpu", None, 1, (), (("int64", (None,)),), [(8,)])
    variables, (x,) = _arguments(wanted, shapes := ShapeEnv())
    adjustments.check_traced(_trace(wanted, variables, [x]))
    accepted = shapes.produce_guards_expression([x])
    answers = [shapes.evaluate_guards_expression(accepted, [torch.ones(n)]) for n in (3, 4, 9)]
    assert answers == [False, True, True]


def test_a_check_of_sizes_becomes_a_condition_of_the_build():
    def body(_, x, y):
        return torch.nn.functional.scaled_dot_product_attention(x, x, y)

    examples = torch.ones(1, 1, 5, 4), torch.ones(1, 1, 5, 4)
    dynamic = [{2: torch.export.Dim.AUTO}] * 2
    graph = convert(torch.export.export(Function(body), examples, dynamic_shapes=dynamic)).graph
    form = (("float32", (1, 1, None, 4)),) * 2
    wanted = CompileRequest(graph, "cpu", None, 1, (), form, [(1, 1, 5, 4)] * 2)
    variables, inputs = _arguments(wanted, shapes := ShapeEnv())
    _trace(wanted, variables, inputs)
    accepted, keys = shapes.produce_guards_expression(inputs), torch.ones(1, 1, 7, 4)
    assert shapes.evaluate_guards_expression(accepted, [keys, keys])
    assert not shapes.evaluate_guards_expression(accepted, [keys, examples[1]])


def compile_processes(parent):
    running = [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if "graphmill_worker.inductor" in child.cmdline()]


def test_a_compile_has_low_priority_and_ends_when_its_build_is_destroyed(built, tmp_path):
    worker, me = Worker(built, make_device("cpu"), Shelf(tmp_path), niceness=1), psutil.Process()
    worker.run()
    (process,) = wait_until(lambda: compile_processes(me))
    wait_until(lambda: process.nice() == min(me.nice() + 1, 19))
    worker.tiers.close()
    wait_until(lambda: not process.is_running())
    assert not worker.compiler.counters


def test_the_compile_process_ends_and_cleans_up_when_its_worker_is_gone(tmp_path):
    (folder := tmp_path / "compile").mkdir()
    command = [sys.executable, "-m", "graphmill_worker.inductor", str(folder)]
    # The death of a worker, however it comes, closes this pipe.
    ended = subprocess.run(command, input=b"", process_group=0)
    assert (ended.returncode, folder.exists()) == (-9, False)
