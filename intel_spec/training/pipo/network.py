"""A checkpoint in torch with PIPO's parts, which are named as its makers name them."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

RANK, ALPHA = 64, 128
TARGETS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


class Lora(nn.Module):
    """A frozen matrix with a low-rank update, which can be switched off."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.is_on = base, True
        self.lora_A = nn.Linear(base.in_features, RANK, bias=False)
        self.lora_B = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x)
        return result + self.lora_B(self.lora_A(x) * (ALPHA / RANK)) if self.is_on else result


class Mtp(nn.Module):
    """One layer like the backbone's last with attention. A new one passes the embedding on."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        width = backbone.config.hidden_size
        self.pre_fc_norm_embedding = _new_norm(backbone, width)
        self.pre_fc_norm_hidden = _new_norm(backbone, width)
        self.fc = nn.Linear(2 * width, width, bias=False)
        last = next(each for each in backbone.layers[::-1] if hasattr(each, "self_attn"))
        self.layers = nn.ModuleList([layer := copy.deepcopy(last)])
        self.norm = copy.deepcopy(backbone.norm)
        layer.self_attn.layer_idx = 0
        for matrix in layer.self_attn.o_proj, layer.mlp.down_proj:
            nn.init.zeros_(matrix.weight)

    def forward(self, states: Tensor, firsts: Tensor, angles: Any, cache: Any) -> Tensor:
        x = self.fc(
            torch.cat([self.pre_fc_norm_embedding(firsts), self.pre_fc_norm_hidden(states)], -1)
        )
        x = self.layers[0](
            x, position_embeddings=angles, attention_mask=None, past_key_values=cache
        )
        normed: Tensor = self.norm(x)
        return normed


class PairedNetwork(nn.Module):
    """It takes one text at a time."""

    def __init__(self, whole: PreTrainedModel, built_in: Mapping[str, Tensor]) -> None:
        """`built_in` has the weights of the checkpoint's own MTP layer, if it has one."""
        super().__init__()
        whole.requires_grad_(False)
        self.model: Any = whole.get_decoder()
        self.lm_head: Any = whole.get_output_embeddings()
        self.model.set_attn_implementation("sdpa")  # which is causal without a mask
        width = self.model.config.hidden_size
        self.mtp = Mtp(self.model).requires_grad_(True)
        if built_in:
            self.mtp.load_state_dict(built_in)
        self.compressor = nn.ModuleDict({"linear": (fold := nn.Linear(2 * width, width))})
        fold.weight.data, fold.bias.data = torch.eye(width).repeat(1, 2), torch.zeros(width)
        self.confidence_head = nn.Sequential()
        self.confidence_head.add_module("norm", _new_norm(self.model, 2 * width))
        self.confidence_head.add_module("fc1", nn.Linear(2 * width, width, bias=False))
        self.confidence_head.add_module("act", nn.SiLU())
        self.confidence_head.add_module("fc2", nn.Linear(width, 1, bias=False))
        for parent in list(self.model.modules()):
            for name in TARGETS:
                if isinstance(base := getattr(parent, name, None), nn.Linear):
                    setattr(parent, name, Lora(base))

    def states(self, pairs: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """Takes [position, 2], and gives [position, width]."""
        folded = self.compressor["linear"](self.model.embed_tokens(pairs).flatten(-2))
        given = {"past_key_values": cache, "use_cache": cache is not None}
        states: Tensor = self.model(inputs_embeds=folded[None], **given).last_hidden_state[0]
        return states

    def second(
        self, states: Tensor, firsts: Tensor, cache: DynamicCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives the states of the second tokens, and the logits of their confidences."""
        start = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(start, start + len(states), device=states.device)[None]
        angles = self.model.rotary_emb(states[None], positions)
        own = self.mtp(states[None], self.model.embed_tokens(firsts)[None], angles, cache)[0]
        return own, self.confidence_head(torch.cat([states, own], -1).detach())[:, 0]

    @torch.no_grad()
    def teachers_logits(self, tokens: Tensor, count: int) -> Tensor:
        """Gives those of the last tokens, by the checkpoint as it came."""
        with self._without_updates():
            states = self.model(tokens[None], use_cache=False).last_hidden_state
        logits: Tensor = self.lm_head(states[0, -count:]).float()
        return logits

    @contextlib.contextmanager
    def _without_updates(self) -> Iterator[None]:
        updates = [each for each in self.modules() if isinstance(each, Lora)]
        try:
            for each in updates:
                each.is_on = False
            yield
        finally:
            for each in updates:
                each.is_on = True


def _new_norm(backbone: Any, size: int) -> nn.Module:
    norm: nn.Module = type(backbone.norm)(size, eps=backbone.config.rms_norm_eps)
    return norm
