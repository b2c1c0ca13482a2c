"""The application around a target that says what a test tells it to."""

import shutil

import numpy as np
import openai
import transformers
from starlette.testclient import TestClient

from intel_spec import Session
from intel_spec.decoding.runner import HostLogits
from intel_spec.serving.app import create_app
from intel_spec.serving.transport.options import ServerOptions
from support.server import listening
from support.tiny import VOCABULARY


class Puppet:
    """Each answer follows the next script for as long as it may, and is the model's own after."""

    def __init__(self, folder, **options):
        session = Session(folder, prefix_cache=False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.scripts, self.prompts, self._texts, self._plans = [], [], {}, {}
        runner = session.models.pair().target.runner
        self._forward, runner.forward = runner.forward, self.forward
        self.http = TestClient(
            create_app(
                session, ServerOptions(("tiny",), **options), {"prompt_lookup_num_tokens": 6}
            )
        )
        self.client = openai.OpenAI(
            base_url="http://testserver/v1", api_key="none", http_client=self.http, max_retries=0
        )

    def forward(self, feeds):
        return [self._steer(*pair) for pair in zip(feeds, self._forward(feeds), strict=True)]

    def _steer(self, feed, logits):
        text = self._texts[feed.slot] = [
            *self._texts.get(feed.slot, [])[: feed.start],
            *feed.tokens,
        ]
        if feed.num_logits and feed.slot not in self._plans:
            self.prompts.append(self.tokenizer.decode(text))
            self._plans[feed.slot] = [*text, *self.tokenizer.encode(self.scripts.pop(0)), 2]
        plan, rows = self._plans.get(feed.slot, []), logits.values.copy()
        for row, end in enumerate(range(len(text) - feed.num_logits + 1, len(text) + 1)):
            if text[:end] == plan[:end] and end < len(plan):
                rows[row] += 50 * np.eye(VOCABULARY)[plan[end]]
        return HostLogits(rows)

    def chat(self, script, messages=({"role": "user", "content": "Hi"},), **options):
        self.scripts.append(script)
        options = {"model": "tiny", "temperature": 0, "max_tokens": 200} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def listening(self):
        return listening(self.http.app)


def puppet_of(family, model, folder, **options):
    """Gives the model the tokenizer and the template of a family."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    family.pretrained().save_pretrained(folder)
    return Puppet(folder, **options)
