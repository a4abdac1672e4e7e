"""A tenant is confined in the middle of a training run, by an operator's commands."""

import subprocess
from contextlib import closing

import pytest

import graphmill
from graphmill_models.broker.publisher import Publisher, task_message
from tests.cluster import GRAPHMILL, Fleet, wait_until
from tests.services import clean_environment
from tests.system import toys
from tests.system.learners import Loop, add_training, assert_trained_as, submit_steps

pytestmark = pytest.mark.slow


def test_training_moves_to_a_dedicated_worker_that_has_nothing_to_do_with_the_broker(tmp_path):
    def cli(arguments):
        environment = clean_environment(url=fleet.url, token=fleet.token)
        command = [*GRAPHMILL, *arguments.split()]
        return subprocess.check_output(command, env=environment, text=True).strip()

    def holders():
        return {(w.tenant, c.tenant) for w in fleet.workers() for c in w.contexts}

    with Fleet(tmp_path, token="the-owner-token") as fleet:
        fleet.start_scheduler()
        shared = fleet.start_worker(token=fleet.client.create_token("worker").secret)
        bystander = fleet.client.session("s").add_graph("g", toys.scale(), compile="never")
        with graphmill.connect(fleet.url, fleet.client.create_token(tenant="a").secret) as client:
            train = add_training(session := client.session("s"))
            submit_steps(train, range(5))[-1].result()
            wait_until(lambda: holders() == {(None, "a")}, "the session to be listed")

            assert "dedicated" in cli("tenants set a --confined")
            steps = submit_steps(train, range(5, 10))
            assert "confined" in steps[0].info().waiting_for
            wait_until(lambda: not holders(), "the shared worker to drop the session")

            with fleet.redis.connect() as redis:
                redis.execute_command("ACL SETUSER default resetpass >unknown-to-newcomers")
                own = fleet.start_worker(
                    token=cli("tokens create --role worker --tenant a --dedicated")
                )
                steps[-1].result()
                assert_trained_as(session, Loop().train(range(10)))
                redis.execute_command("ACL SETUSER default nopass")

                [worker] = fleet.workers(own)
                with closing(Publisher(fleet.redis.url, "graphmill:")) as publisher:
                    publisher.send(
                        task_message(worker.id, "run", 1, b"not a task, and fatal if read")
                    )
                submit_steps(train, [10])[-1].result()
                assert redis.llen(f"graphmill:worker.{worker.id}") == 1

        assert toys.values(bystander.map(toys.rows(2))) == toys.doubled(2)
        wait_until(lambda: holders() == {(None, "default"), ("a", "a")}, "both to be listed")
        assert (own.stop(), shared.stop()) == (0, 0)
        assert "Traceback" not in own.output() + shared.output()
