import logging
import queue
import uuid

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import graphmill
from tests.exported import Function
from tests.system import toys
from tests.system.toys import row


@pytest.fixture
def name(client):
    name = f"named-{uuid.uuid4().hex[:8]}"
    yield name
    for session in client.sessions():
        if session.name == name:
            session.delete()


def test_a_session_is_reopened_with_its_graphs_and_options(cluster, client, name):
    client.session(name, max_batch=4).add_graph("g", toys.scale())
    with graphmill.connect(cluster.url) as other:
        again = other.session(name, create=False)
        assert again.info().options.max_batch == 4
        assert again.graph("g").run(row(3))["output"] == 6
        assert name in [session.name for session in other.sessions()]


def test_options_given_again_must_agree(client, name):
    client.session(name, max_format_changes=2)
    client.session(name, max_format_changes=2)
    with pytest.raises(graphmill.Conflict, match="max_format_changes"):
        client.session(name, max_format_changes=3)


def test_a_deterministic_session_and_its_fork_refuse_what_the_others_run(client, name, session):
    x = torch.arange(3.0)
    put = torch.export.export(Function(lambda _, x: x.put(x.long(), -x)), (x,))
    strict = client.session(name, deterministic=True)
    strict.add_graph("put", put)
    for refusing in (strict, strict.fork(f"{name}-fork")):
        with pytest.raises(graphmill.JobFailed, match="no deterministic kernel for put_"):
            refusing.graph("put").run(x)
    plain = client.session(session.name, deterministic=False)
    assert plain.add_graph("put", put).run(x)["output"].tolist() == [0, -1, -2]


def test_a_missing_session_is_not_found_unless_created(client, name):
    with pytest.raises(graphmill.NotFound, match=name):
        client.session(name, create=False)
    with pytest.raises(graphmill.NotFound, match=name):
        client.find_session(name)


@pytest.mark.parametrize("bad", ["", "a/b", "a b", "x" * 65, "ü", "a\n", None])
def test_a_bad_name_is_refused(client, bad):
    with pytest.raises(graphmill.InvalidInput, match="1 to 64 letters"):
        client.session(bad)


def test_an_unknown_option_is_refused_with_the_nearest(client, name):
    with pytest.raises(graphmill.InvalidInput, match="did you mean 'max_batch'"):
        client.session(name, maxbatch=3)


def test_close_finishes_jobs_frees_the_device_and_keeps_the_data(client, session):
    graph = session.add_graph("count", toys.counter())
    jobs = graph.submit_many([[1.0]] * 3)
    session.close()
    assert [job.status() for job in jobs] == ["succeeded"] * 3
    assert session.name not in {c.session for w in client.workers() for c in w.contexts}
    assert (session.info().state, session.info().unsaved) == ("closed", 0)
    with pytest.raises(graphmill.Conflict, match="closed"):
        graph.submit([1.0])
    session.close()
    assert client.session(session.name).graph("count").run([1.0])["output"] == 15


def test_a_with_block_closes_the_session(session):
    with session:
        assert session.info().state == "open"
    assert session.info().state == "closed"


def test_delete_removes_everything_and_frees_the_name(client, session):
    job = session.add_graph("g", toys.scale()).submit(row(1))
    job.wait()
    session.delete()
    with pytest.raises(graphmill.NotFound):
        client.job(job.id)
    fresh = client.session(session.name)
    assert (fresh.graphs(), fresh.variables()) == ([], {})


def test_a_paused_session_accepts_jobs_and_starts_none(session):
    graph = session.add_graph("g", toys.scale())
    session.pause()
    job = graph.submit(row(1))
    assert "resumed" in job.info().waiting_for
    assert session.info().paused
    session.resume()
    assert job.result()["output"] == 2


def test_commands_take_their_turn_among_jobs(session):
    graph = session.add_graph("g", toys.scale())
    session.pause()
    before, old = graph.submit(row(1)), session.get_variable("factor", wait=False)
    write = session.set_variable("factor", [5], wait=False)
    after, new = graph.submit(row(1)), session.get_variable("factor", wait=False)
    session.resume()
    assert isinstance(write, graphmill.Job)
    assert write.result() is None
    assert (before.result()["output"], after.result()["output"]) == (2, 5)
    assert (old.result(), new.result()) == (2, 5)


def test_a_wrong_variable_or_value_is_refused(session):
    session.add_graph("g", toys.scale())
    with pytest.raises(graphmill.NotFound, match="facter"):
        session.get_variable("facter")
    with pytest.raises(graphmill.InvalidInput, match="'factor' must have dtype float32"):
        session.set_variable("factor", np.ones(1, np.int32))
    with pytest.raises(graphmill.InvalidInput, match="factor"):
        session.set_variable("factor", [1.0, 2.0])


def test_checkpoints_are_restored_forked_and_loaded_by_record_or_name(client, session, name):
    graph = session.add_graph("g", toys.scale())
    first = session.checkpoint()
    session.set_variable("factor", [3.0])
    second = session.checkpoint("three", wait=False).result()
    assert {first, second} <= set(session.checkpoints())

    fork = session.fork(name, first)
    assert fork.graph("g").run(row(1))["output"] == 2
    fork.load_variables(second)
    assert fork.graph("g").run(row(1))["output"] == 3
    with pytest.raises(graphmill.InvalidInput, match="load_variables takes any session's"):
        fork.restore(second)

    session.restore(first)
    assert graph.run(row(1))["output"] == 2
    session.load_variables("three")
    assert graph.run(row(1))["output"] == 3
    session.delete_checkpoint(second)
    with pytest.raises(graphmill.NotFound, match="three"):
        session.restore("three")


def test_variables_go_to_a_file_and_come_back_in_bf16(session, tmp_path):
    session.add_graph("g", toys.scale(1.5, torch.bfloat16))
    path = session.save_variables(tmp_path / "weights.safetensors")
    model = toys.Scale(0.0, torch.bfloat16)
    model.load_state_dict(load_file(path), strict=True)
    assert model.factor.item() == 1.5
    assert list(tmp_path.iterdir()) == [path]

    save_file({"factor": torch.tensor([-4.0], dtype=torch.bfloat16)}, path)
    session.load_variables(str(path))
    assert session.get_variable("factor") == -4
    session.load_variables(model.state_dict())
    assert session.get_variable("factor") == 1.5


def test_a_queued_save_writes_the_values_of_its_turn(session, tmp_path):
    session.add_graph("g", toys.mlp_program())
    job = session.save_variables(tmp_path / "bias.safetensors", names="2.b*", wait=False)
    session.set_variable("2.bias", [0, 0])
    saved = load_file(job.result())
    assert list(saved) == ["2.bias"]
    assert torch.equal(saved["2.bias"], toys.mlp()[2].bias)


def test_paths_that_cannot_work_are_refused_at_once(session, tmp_path):
    with pytest.raises(graphmill.InvalidInput, match=r"the folder .* does not exist"):
        session.save_variables(tmp_path / "missing" / "w.safetensors")
    with pytest.raises(graphmill.InvalidInput, match="there is none at"):
        session.load_variables("missing.safetensors")


def test_summary_callbacks_start_now_survive_errors_and_are_made_by_close(session, caplog):
    graph = session.add_graph("g", toys.scale(), summary="output")
    graph.run(row(100))
    seen = []

    def note(name, tensors):
        seen.append((name, tensors["output"].item()))
        raise ValueError("a user's slip")

    session.on("summary", note)
    with caplog.at_level(logging.ERROR, "graphmill"):
        for value in range(3):
            graph.run(row(value))
        session.close()
    assert seen == [("g", 0), ("g", 2), ("g", 4)]
    assert caplog.text.count("ValueError: a user's slip") == 3
    assert toys.values(graph.summaries().values()) == [200, 0, 2, 4]
    assert list(graph.summaries(after=1)) == [2, 3]


def test_a_save_callback_gets_the_checkpoints_values_until_cancelled(session):
    session.add_graph("g", toys.scale())
    saves, witness = queue.SimpleQueue(), []
    subscription = session.on("save", lambda name, tensors: saves.put((name, dict(tensors))))
    other = session.on("save", lambda name, tensors: witness.append(name))
    session.checkpoint("one")
    assert saves.get(timeout=60) == ("one", {"factor": 2})
    subscription.cancel()
    session.checkpoint("two")
    other.catch_up()
    assert witness == ["one", "two"]
    assert saves.empty()
