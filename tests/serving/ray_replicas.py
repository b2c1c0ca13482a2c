"""Two replicas under Ray Serve. `make test-ray` runs this where there is only the loopback."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.checks import new_ids, reference_ids
from support.server import serving
from support.tiny import byte_tokenizer


def test_two_replicas_share_the_work_and_give_the_librarys_text(library, bundle, model):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    flags = "--ray", "--replicas", 2, "--served-model-name", "tiny", "--threads", 1
    with serving(bundle, *flags) as server:

        def complete(token):
            options = {"max_tokens": 40, "temperature": 0, "stream": True}
            chunks = server.client.completions.create(model="tiny", prompt=[token], **options)
            return "".join(chunk.choices[0].text for chunk in chunks)

        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(complete, tokens := range(40, 64)))
        for token, text in zip(tokens, texts, strict=True):
            ids, _ = new_ids(model, [token], max_new_tokens=40, eos_token_id=2)
            assert text == byte_tokenizer().decode(ids, skip_special_tokens=True)
        # Each replica has counters of its own.
        counts = [server.metric('intel_spec_requests_total{status="200"}') for _ in range(40)]
        assert 0 < min(counts) == len(texts) - max(counts)
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        join = [sys.executable, "-c", "import ray; ray.init('auto')"]
        stranger = subprocess.run(join, capture_output=True, text=True, check=False)
        assert "AuthenticationError" in stranger.stderr
    assert server.process.returncode == 0


def test_a_replica_shards_its_target_and_leaves_no_follower(checkpoint):
    flags = "--ray", "--tensor-parallel", 2, "--replicas", 1, "--served-model-name", "tiny"
    with serving(checkpoint(), *flags) as server:
        options = {"max_tokens": 20, "temperature": 0}
        [choice] = server.client.completions.create(model="tiny", prompt=[40], **options).choices
        assert choice.text == byte_tokenizer().decode(
            reference_ids(checkpoint(), [40], 20), skip_special_tokens=True
        )
        family = psutil.Process(server.process.pid).children(recursive=True)
        [follower] = (each for each in family if "sharding.follower" in " ".join(each.cmdline()))
    assert psutil.wait_procs([follower], 30)[0] or follower.status() == psutil.STATUS_ZOMBIE
