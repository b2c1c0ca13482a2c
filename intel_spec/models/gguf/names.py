"""Gives the name that llama.cpp's converter has for each of a description's tensors."""

import re
from collections.abc import Iterable

import gguf

# The gguf package lacks the newest architectures, which name most tensors as an older one does.
_KIN = {"lfm3": "lfm2", "muse-glimmer": "gemma3", "qwen4exp": "qwen35moe", "qwen3next": "qwen35moe"}
# Names that the package's own table does not take as they are.
_ALIASES = {
    r"(?<=linear_attn)\.dt_bias$": ".dt_proj.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.router\.norm\.weight$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
    r".*\.ngram_embedding\b": "per_layer_token_embd",
    r"^model\.norm_f\b": "output_norm",
    r"\.hc_norm\.": ".norm.",
    r"\.(?:input_mix_weight_|block_)(down|up|inject)(?:_weight)?\.": r".\1.",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"\.nextn\.hyper_connection_mixer\.": ".nextn.hc_head_",
}
# The same, within a block.
_IN_A_BLOCK = {
    r"(?:\w+\.)?experts\.(\w+)_proj": r"ffn_\1_exps",
    r"(?:mixer\.shared_experts|shared_mlp)\.(gate|up|down)_proj": r"ffn_\1_shexp",
    r"shared_mlp\.output_linear": "ffn_down_shexp",
    r"mlp\.router(?=\.(weight|bias))|mixer\.gate(?=\.weight)": "ffn_gate_inp",
    r".*\.(e_score_correction|expert)_bias": "exp_probs_b.bias",
    r"(?:mixer|mamba)\.(in|out)_proj": r"ssm_\1",
    r"(?:mixer|mamba)\.(conv1d|norm)": r"ssm_\1",
    r"(?:mixer|mamba)\.A_log": "ssm_a",
    r"(?:mixer|mamba)\.D": "ssm_d",
    r"(?:mixer|mamba)\.dt_bias": "ssm_dt.bias",
    r"mixer\.([qkv])_proj": r"attn_\1",
    r"mixer\.o_proj": "attn_output",
    r"mixer\.(up|down)_proj": r"ffn_\1",
    r"norm": "attn_norm",
    r"self_attn\.gate_proj": "attn_gate",
    r"post_operator_norm": "post_attention_norm",
    r"post_ffn_norm": "post_ffw_norm",
    r"attn_hyper_connection\.(\w+)": r"hc_attn_\1",
    r"mlp_hyper_connection\.(\w+)": r"hc_ffn_\1",
    r"self_attn\.indexer\.([qk])_(?:layer)?(proj|norm)": r"indexer.\1_\2",
    r"ple\.(\w+?)(?:_proj)?": r"ple_\1",
}
_HEAD_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "norm_f": "shared_head_norm",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def file_names(names: Iterable[str], architecture: str, depth: int, first: int) -> dict[str, str]:
    """A drafting head lies after its target's blocks, as the block `first`."""
    kin = _KIN.get(architecture, architecture)
    [known] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == kin)
    table, found = gguf.get_tensor_name_map(known, depth), {}
    for name in names:
        alias = _alias(_in_block(name, first) if first else name)
        found[name] = table.get_name(alias, (".weight", ".bias", ".scale")) or alias
    if architecture == "lfm3":
        found["model.embedding_norm.weight"] = "output_norm.weight"
    if not any(name.endswith("_exps.weight") for name in found.values()):
        return {ours: theirs.replace("_shexp.", ".") for ours, theirs in found.items()}
    return found


def _in_block(name: str, block: int) -> str:
    """Nemotron's head has two layers, which share the block."""
    if name == "model.layers.1.norm.weight":
        return f"blk.{block}.post_attention_norm.weight"
    module, _, rest = re.sub(r"model\.(layers\.\d\.)?", "", name, count=1).partition(".")
    if module in _HEAD_MODULES and ".layers." not in name:
        return f"blk.{block}.nextn.{_HEAD_MODULES[module]}.{rest}"
    return f"model.layers.{block}.{module}.{rest}"


def _alias(name: str) -> str:
    for ours, theirs in _ALIASES.items():
        name = re.sub(ours, theirs, name)
    if block := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
        for ours, theirs in _IN_A_BLOCK.items():
            if found := re.match(rf"(?:{ours})(?=\.|$)", block[2]):
                return f"blk.{block[1]}.{found.expand(theirs)}{block[2][found.end() :]}"
    return name
