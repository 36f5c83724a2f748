"""A tiny random model of any architecture, with windows short enough to matter."""

import torch
from support import small_tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

SIZES = {
    32: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim lru_width mamba_d_ssm",
    16: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim ffn_hidden_size dff d_inner "
    "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dim_ff kv_lora_rank q_lora_rank",
    8: "head_dim global_head_dim v_head_dim dim_head hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim",
    5: "sliding_window window_size attention_window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads depth "
    "num_experts_per_tok moe_k linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}


def tiny_config(kind, **overrides):
    tokenizer, default = small_tokenizer(), kind()
    settings = {name: size for size, names in SIZES.items() for name in names.split()}
    settings |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer))
    settings |= {"initializer_range": 0.4, "init_std": 0.4, "is_decoder": True, "bos_token_id": None}
    settings |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    stored = default.to_dict()
    settings = {name: value for name, value in settings.items() if name in stored}
    if "qk_rope_head_dim" in settings:
        settings |= {"num_key_value_heads": 4, "head_dim": 4}
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := list(dict.fromkeys(stored.get(name) or ())):
            settings[name] = [kinds[0], kinds[-1]]
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name), PreTrainedConfig):
            settings[name] = tiny_config(type(part))
    return kind(**settings | overrides)


def tiny(model_type, loader=AutoModelForCausalLM, **overrides):
    config = tiny_config(CONFIG_MAPPING[model_type], **HYBRID.get(model_type, {}) | overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return loader.from_config(config).eval()


# Each way of attending that we know of. Any other model is packed too, if it passes its trial.
PACKED = """apertus arcee cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 exaone4 falcon gemma gemma2 gemma3 gemma3_text
    gemma4 gemma4_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe llama llama4_text
    ministral ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
    seed_oss smollm3 stablelm starcoder2""".split()  # noqa: SIM905
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_n_groups": 1}
HYBRID = {
    "qwen3_5_text": {},
    "qwen3_next": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": 16, **_MAMBA},
    "falcon_h1": {"mamba_d_head": 8, **_MAMBA},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "mamba2": {"head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8},
}
