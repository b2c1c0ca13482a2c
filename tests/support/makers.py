"""Tiny heads in their makers' own code, which `make test-heads` installs.

Each has logits(states, tokens, steps): those of a round that begins after all but the last
`steps - 1` tokens, which stand for its guesses. `states` are transformers' outputs for the text.
"""

import json
from unittest import mock

import torch
import transformers
from dflash import model as dflash
from safetensors.torch import save_file
from speculators import models as speculators
from speculators.models.dflash import core as dflash_core
from speculators.models.dspark import core as dspark_core

from support.tiny import VOCABULARY, text_config

REDUCED = torch.tensor([n for n in range(VOCABULARY) if n % 7])
MASK, BLOCK = 271, 5


def layers(model_type, depth=1, **changes):
    sizes = text_config(model_type, num_hidden_layers=depth, head_dim=32, **changes)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config._attn_implementation = "eager"
    return config


class Maker:
    ids = torch.arange(VOCABULARY)
    layer_shift = 0
    confidences = None

    def __init__(self, target, **options):
        torch.manual_seed(1)
        self.target, self.model = target.requires_grad_(False), self.make(target, **options).eval()
        for weight in self.model.parameters():
            if weight.ndim > 1:
                weight.data = torch.randn_like(weight) * weight.shape[1] ** -0.5
            else:
                weight.data += 0.1 * torch.randn_like(weight)
        self.lacks = ["verifier_"]
        self.share(target)

    def share(self, target):
        self.model.embed_tokens = target.get_input_embeddings()
        self.lacks.append("embed_tokens")
        if len(self.ids) == VOCABULARY:
            self.model.lm_head = target.lm_head
            self.lacks.append("lm_head")
        else:
            self.model.d2t = self.ids - torch.arange(len(self.ids))
            self.model.t2d = torch.isin(torch.arange(VOCABULARY), self.ids)

    def tapped(self, states, inputs, count):
        """`inputs` number the layers' inputs."""
        found = [states.hidden_states[n - self.layer_shift][:, :count] for n in inputs]
        return torch.cat(found, -1)

    def tensors(self):
        held = self.model.state_dict().items()
        return {n: t.clone() for n, t in held if not any(each in n for each in self.lacks)}

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        self.model.config.save_pretrained(folder)
        save_file(self.tensors(), folder / "model.safetensors")
        return folder


def last_logits(model, call):
    found = []
    with model.lm_head.register_forward_hook(lambda *seen: found.append(seen[-1][0])):
        call()
    return found


class Eagle3(Maker):
    ids, taps = REDUCED, (2, 1)

    def make(self, target, layer=("llama",), **options):
        config = speculators.Eagle3SpeculatorConfig(
            transformer_layer_config=layers(*layer),
            draft_vocab_size=len(self.ids),
            eagle_aux_hidden_state_layer_ids=list(self.taps),
            **options,
        )
        return speculators.Eagle3DraftModel(config)

    def logits(self, states, tokens, steps):
        count = len(tokens) - steps
        rows = torch.nn.functional.pad(self.tapped(states, self.taps, count), (0, 0, 0, steps - 1))
        given = rows, tokens[None, 1:], torch.zeros(1, len(tokens) - 1, dtype=torch.long)
        found = last_logits(self.model, lambda: self.model(*given, ttt_steps=steps))
        return torch.stack([each[count - 1] for each in found])


class OriginalEagle3(Eagle3):
    """It is saved as EAGLE saves it, and so reads the inputs 2, N // 2 and N - 3."""

    taps = 2, 4, 5

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        config = self.model.config.transformer_layer_config.to_diff_dict()
        own = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(self.ids)}
        (folder / "config.json").write_text(json.dumps(config | own))
        tensors = {n.replace("layers.0.", "midlayer."): t for n, t in self.tensors().items()}
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder


class Mtp(Maker):
    def make(self, target):
        target.config._attn_implementation = "eager"
        config = speculators.MTPSpeculatorConfig(transformer_layer_config=target.config)
        return speculators.MTPDraftModel(config)

    def logits(self, states, tokens, steps):
        """Its own forward is for training, where a step does not see the text's first step."""
        model, found = self.model, []
        rows = self.tapped(states, [-1], len(tokens) - steps)
        for _ in range(steps):
            count = rows.shape[1]
            positions = torch.arange(count)[None]
            is_hybrid = self.target.config.model_type.startswith("qwen3_5")
            angles = model.rotary_emb(rows, positions.expand(3, 1, -1) if is_hybrid else positions)
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            embeddings = model.embed_tokens(tokens[None, 1 : count + 1])
            own = model.mtp_layers[0](rows, embeddings, mask, positions, angles)[:, -1:]
            rows = torch.cat([rows, own], 1)
            found.append(model.lm_head(own[0, 0]))
        return torch.stack(found)


class DFlash(Maker):
    taps = 1, 2

    def make(self, target, kind="DFlash", **options):
        config = getattr(speculators, f"{kind}SpeculatorConfig")(
            transformer_layer_config=layers("qwen3", 2),
            draft_vocab_size=len(self.ids),
            aux_hidden_state_layer_ids=list(self.taps),
            block_size=BLOCK,
            mask_token_id=MASK,
            **options,
        )
        return getattr(speculators, f"{kind}DraftModel")(config)

    def logits(self, states, tokens, steps):
        count, model = len(tokens) - steps, self.model
        rows = torch.nn.functional.pad(self.tapped(states, self.taps, count), (0, 0, 0, BLOCK))
        ids = torch.nn.functional.pad(tokens, (0, BLOCK - steps))[None]
        anchors = torch.tensor([count]), torch.tensor([True])
        core = dspark_core if isinstance(model, speculators.DSparkDraftModel) else dflash_core
        with (
            mock.patch.object(dflash_core, "select_anchors", return_value=anchors),
            mock.patch.object(core, "compute_metrics", return_value=(0, 0)) as scoring,
        ):
            model(rows, ids, torch.ones_like(ids), rows[..., :128], 0 * ids, max_anchors=1)
        first, (logits, _, confidences, *_) = (
            1 - model.config.sample_from_anchor,
            scoring.call_args[0],
        )
        if core is dspark_core:
            self.confidences = confidences[0, first : first + steps].sigmoid()
        return logits[0, first : first + steps]


class DSpark(DFlash):
    ids = REDUCED

    def make(self, target, **options):
        return super().make(target, "DSpark", markov_rank=32, **options)


class OriginalDFlash(Maker):
    """Its first layer has a window, and there a block is causal."""

    def make(self, target):
        kinds = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
        own = {"mask_token_id": MASK, "target_layer_ids": [0, 2], "output_multiplier": 0.5}
        depth = target.config.num_hidden_layers
        config = layers("qwen3", 2, sliding_window=8, num_target_layers=depth, **kinds)
        config.block_size, config.dflash_config = BLOCK, own
        return dflash.DFlashDraftModel(config)

    def share(self, target):
        """It never holds the target's matrices."""

    def logits(self, states, tokens, steps):
        count, model = len(tokens) - steps, self.model
        block = self.target.get_input_embeddings()(
            torch.tensor([[tokens[count], *[MASK] * (BLOCK - 1)]])
        )
        rows = dflash.extract_context_feature(
            states.hidden_states, [n - self.layer_shift for n in model.target_layer_ids]
        )
        hidden = model(
            torch.arange(count + BLOCK)[None], noise_embedding=block, target_hidden=rows[:, :count]
        )
        return model.compute_logits(hidden, self.target.lm_head)[0, 1 : steps + 1]


class Assistant(Maker):
    def make(self, target):
        kinds = ["sliding_attention", "sliding_attention", "full_attention"]
        own = {
            "hidden_size": 64,
            "num_hidden_layers": 3,
            "layer_types": kinds,
            "num_kv_shared_layers": 3,
        }
        off = {
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
        }
        text = text_config("gemma4_text", **own, **off) | {"model_type": "gemma4_text"}
        config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=128)
        return transformers.Gemma4AssistantForCausalLM(config)

    def share(self, target):
        self.lacks.append("lm_head")  # which is tied to its own embeddings
        for layer in self.model.model.layers:
            layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5

    def logits(self, states, tokens, steps):
        count, found = len(tokens) - steps, []
        first = {"full_attention": 0, "sliding_attention": max(0, count - 8)}
        shared = {
            k: [t[:, :, first[k] : count] for t in pair]
            for k, pair in states.shared_kv_states.items()
        }
        hidden = self.tapped(states, [-1], count)[:, -1:]
        for token in tokens[count:]:
            pair = torch.cat([self.target.get_input_embeddings()(token[None, None]), hidden], -1)
            output = self.model(
                inputs_embeds=pair, position_ids=torch.tensor([[count]]), shared_kv_states=shared
            )
            hidden = output.last_hidden_state
            found.append(output.logits[0, 0])
        return torch.stack(found)
