"""One target over two processes. test_runners.py holds it to the conformance suite."""

import json
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from intel_spec import Session
from intel_spec.engines.torch.sharding import team
from intel_spec.environment import prepare_environment
from intel_spec.errors import ModelError, UsageError
from support.checks import assert_accepted_and_rejected, flat_cost, reference_ids
from support.gaudi import follow_with_a_bridge
from support.heads import first_logits, relative_error, save_head

PROMPT, TWO = list(range(20, 60)), {"tensor_parallel": 2, "max_context": 128}


def followers_of(session):
    return session.models.pair().target.runner.leader.team.followers


def test_two_ranks_hold_half_each_and_write_one_processs_text(checkpoint, noisy_draft, monkeypatch):
    due = reference_ids(checkpoint(), PROMPT, 40)
    with Session(checkpoint(), draft_model=noisy_draft, **TWO) as session:
        assert "sharded over 2 processes" in str(session.engine)
        pair = session.models.pair()
        share, whole = (each.runner._passes.step.model for each in (pair.target, pair.draft))
        held = sum(each.untyped_storage().nbytes() for each in share.parameters())
        assert 0.5 <= held / sum(each.nbytes for each in whole.parameters()) < 0.51

        pair.experience.check, pair.experience.draft = flat_cost(1.0), flat_cost(0.01)
        early = {"assistant_early_exit": 1, "num_assistant_tokens": 2}
        for options in {"num_assistant_tokens": 4}, {"draft_tree": True}, early:
            answer = session.generate(PROMPT, max_new_tokens=40, **options)
            assert answer.token_ids == due
            assert_accepted_and_rejected(answer.stats)

        with monkeypatch.context() as patch:
            patch.setattr(team, "wait", lambda *_, **__: signal.raise_signal(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                session.generate(PROMPT[::-1], max_new_tokens=4)
        assert session.generate(PROMPT, max_new_tokens=40).token_ids == due
        with pytest.raises(UsageError, match="Close the other sharded model"):
            Session(checkpoint(), **TWO)
        [follower] = followers_of(session)
    assert follower.poll() is not None


def test_a_head_drafts_for_a_sharded_target(checkpoint, tmp_path):
    head = save_head(tmp_path, checkpoint(), "dspark")
    due = first_logits(Session(checkpoint(), draft_model=head, backend="torch"), PROMPT)
    with Session(checkpoint(), draft_model=head, **TWO) as session:
        assert relative_error(first_logits(session, PROMPT), due) < 1e-4


def test_a_rank_that_dies_ends_the_others_with_one_error(checkpoint):
    with Session(checkpoint(num_key_value_heads=4), tensor_parallel=4) as session:
        stream, followers = session.stream(PROMPT, max_new_tokens=400), followers_of(session)
        next(stream)
        followers[1].kill()
        for call in stream.complete, lambda: session.generate(PROMPT):
            with pytest.raises(ModelError, match=r"Rank 2 of 4 has ended \(it got SIGKILL\)"):
                call()
        assert all(each.poll() is not None for each in followers)


def test_a_rank_that_cannot_start_says_why(checkpoint, monkeypatch):
    monkeypatch.setattr(team, "_FOLLOWER", "intel_spec.gone")
    with pytest.raises(
        ModelError, match=r"Rank 1 of 2 has ended .*No module named intel_spec.gone"
    ):
        Session(checkpoint(), **TWO)


@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_killing_either_process_of_a_server_leaves_no_orphan(checkpoint, victim):
    pytest.importorskip("fastapi")
    command = "serve", "-m", checkpoint(), "--tensor-parallel", "2", "--port", "0"
    with subprocess.Popen(
        [sys.executable, "-m", "intel_spec", *command], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line))
            )
            body = json.dumps({"prompt": PROMPT, "max_tokens": 5}).encode()
            request = urllib.request.Request(
                f"{url}/v1/completions", body, {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] == 5
            [follower] = psutil.Process(server.pid).children()
            (server if victim == "leader" else follower).kill()
            said = server.stderr.read()
        finally:
            server.kill()
    assert psutil.wait_procs([follower], 30)[0] or follower.status() == psutil.STATUS_ZOMBIE
    if victim == "follower":
        assert (server.returncode, said.count("error: Rank 1 of 2 has ended")) == (1, 1)
        assert "Traceback" not in said


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", "01")
def test_gaudis_share_a_target(checkpoint, noisy_draft, bridge, monkeypatch, tmp_path, is_lazy):
    for name in "PT_HPU_ENABLE_LAZY_COLLECTIVES", "PT_HPU_RECIPE_CACHE_CONFIG":
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", is_lazy)
    prepare_environment()
    follow_with_a_bridge(monkeypatch, tmp_path)
    with Session(
        checkpoint(), draft_model=noisy_draft, weight_format="fp32", max_batch=1, **TWO
    ) as session:
        session.warm_up()
        graphs = bridge.graphs
        answer = session.generate(PROMPT, max_new_tokens=30, num_assistant_tokens=3)
        assert (session.engine.device, bridge.graphs) == ("hpu", graphs)
    assert answer.token_ids == reference_ids(checkpoint(), PROMPT, 30)
    assert_accepted_and_rejected(answer.stats)


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("llama", {"tensor_parallel": 3}, "does not divide the 2 key-value heads .* one of 1, 2"),
        ("llama", {"tensor_parallel": 0}, "tensor_parallel"),
        ("llama", {"backend": "openvino"}, "needs the torch backend"),
        ("gpt2", {}, "no plan of plain rows and columns for gpt2"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_a_process_starts(
    checkpoint, monkeypatch, model_type, options, reason
):
    monkeypatch.setattr(team.Team, "_start", lambda *_: pytest.fail("a process started"))
    with pytest.raises(UsageError, match=reason):
        Session(checkpoint(model_type), **TWO | options)


def test_too_few_cards_are_named(checkpoint, bridge):
    bridge.cards = 1
    with pytest.raises(UsageError, match="there are only 1 cards"):
        Session(checkpoint(), **TWO)
