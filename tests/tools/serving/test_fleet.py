"""Two replicas behind the real vllm-router."""

import signal
from pathlib import Path

import pytest

from specc.tools.cli.program import cli
from specc.tools.serving.agents import AGENTS, REPLICA_FLAGS, TURNS, run_agents
from specc.tools.serving.fleet import ROUTER_FLAGS, SHUTDOWN_DELAY, start_fleet
from support.services.serving import wait_until

yaml = pytest.importorskip("yaml")
launch_router = pytest.importorskip("vllm_router.launch_router")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_agents_keep_their_prefixes_and_their_requests_when_a_replica_goes(endless_bundle, stop):
    # With a delay, so small a model would answer everything before the replica refused anything.
    flags = *REPLICA_FLAGS, "--shutdown-delay", 0
    with start_fleet(endless_bundle, "vllm-router", flags=flags) as fleet:
        outcome = run_agents(fleet, stop)
        ends = {None, 0 if stop == signal.SIGTERM else -stop}
        wait_until(lambda: {each.process.poll() for each in fleet.replicas} == ends)
    assert len(outcome.turns) == AGENTS * TURNS == 200
    assert outcome.cached_share >= 0.8
    assert outcome.lost(later=True) == 0
    assert stop == signal.SIGKILL or outcome.lost(later=False) == 0


def test_the_manifest_has_the_flags_that_are_tested_here():
    documents = yaml.safe_load_all(
        (Path(__file__).parents[3] / "deploy/kubernetes.yaml").read_text()
    )
    pods = [each["spec"]["template"]["spec"] for each in documents if "template" in each["spec"]]
    (name, *replica), router = (pod["containers"][0]["args"] for pod in pods)
    assert cli.commands[name].make_context(name, replica).params["shutdown_delay"] == SHUTDOWN_DELAY
    assert {*router} >= {*map("=".join, zip(ROUTER_FLAGS[::2], ROUTER_FLAGS[1::2], strict=True))}
    assert len(launch_router.parse_router_args(router).worker_urls) == 2
