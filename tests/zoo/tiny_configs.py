"""Shrinks the default config of any architecture of transformers, by the names of its settings."""

import inspect

import transformers

WIDTH = 32
WORDS = 64
LENGTH = 8  # of a sample
_LAYERS = 2


def _by_name(names_by_size):
    return {name: size for size, names in names_by_size.items() for name in names.split()}


_DEPTHS = _by_name(
    {
        _LAYERS: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
            num_decoder_layers depth"""
    }
)
# The most that a number may be.
_NUMBERS = _DEPTHS | _by_name(
    {
        WORDS: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
            entity_vocab_size unpadded_vocab_size shape_vocab_size pronunciation_vocab_size
            encoder_hash_byte_group_vocab max_position_embeddings n_positions max_seq_len image_size mamba_d_ssm""",
        WIDTH: """hidden_size d_model n_embd n_embed emb_dim dim embed_dim embedding_size embedding_dim hidden_dim
            word_embed_proj_dim projection_dim intermediate_size intermediate_size_mlp ffn_dim d_ff d_inner n_inner dff
            encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff feed_forward_size dense_intermediate_size lru_width
            attention_hidden_size input_embedding_size output_embedding_size pooler_hidden_size out_hidden_size
            prefix_dense_intermediate_size mlp_only_intermediate_size mlp_dim output_dim audio_hidden_size d_latents
            downsample_hidden_size shape_embed_dim pronunciation_embed_dim hidden_size_global adapter_in_dim
            adapter_out_dim adapter_input_size decoder_hidden_size mamba_d_head mamba_head_dim""",
        16: """head_dim d_kv d_head dim_head attention_head_size kv_channels v_head_dim global_head_dim swa_head_dim
            moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
            shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size
            expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim
            linear_head_dim index_head_dim hidden_size_per_layer_input""",
        8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state chunk_size
            mamba_chunk_size laurel_rank hc_lowrank adapter_rank num_latents groups_width""",
        4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num time_step_rank
            mamba_dt_rank sliding_window index_topk num_groups""",
        2: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads
            attention_heads num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_kv_heads
            linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads num_experts_per_tok
            num_experts_per_token moe_topk moe_k top_k_experts swa_num_attention_heads swa_num_key_value_heads o_groups
            mamba_n_heads mamba_num_heads n_mamba_heads attn_layer_period num_filters window_size""",
        1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers attn_layer_offset
            num_self_attends_per_block index_num_heads""",
        0: "num_kv_shared_layers",
    }
)
# The same for each entry of a list, as vision models have one for each of their stages.
_LISTS = _by_name(
    {
        WORDS: "image_size",
        WIDTH: """hidden_sizes embed_dim embed_dims neck_hidden_sizes conv_dim intermediate_size stage_in_channels
            stage_mid_channels stage_out_channels stem_channels""",
        2: "num_heads num_attention_heads mlp_ratios stage_numb_of_layers",
        1: "depths depth stage_num_blocks n_attn_blocks num_block_repeats",
    }
)
# Defaults of None, with which some architectures cannot be built.
_IF_NONE = {"pad_token_id": 0, "decoder_start_token_id": 0, "vocab_size": WORDS, "num_experts_per_tok": 2}

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_T5 = {"decoder_start_token_id": 0}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}
# By model type, what those rules get wrong.
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [4, 2, 2]}}},
    "cpmant": {"init_std": 0.02},  # with its own of 1, training amplifies each rounding error
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "falcon_h1": {"mamba_d_head": 32},
    "focalnet": {"hidden_sizes": [8, 16, 32, 64], "embed_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hiera": {"embed_dim": 8},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_pool_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "longt5": _T5,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "ministral": {"head_dim": 16},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.05, "finegrained_output": False},
    "mobilevitv2": {"width_multiplier": 0.125},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"max_position_embeddings": LENGTH, "image_size": 8},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"axial_pos_shape": [2, 4], "axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"]},
    "siglip2_vision_model": {"num_patches": 4, "patch_size": 4},
    "swin": {"embed_dim": 8},
    "switch_transformers": _T5,
    "t5": _T5,
    "textnet": {"stem_out_channels": WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "attention_head_dim": WIDTH,
        "attention_hidden_size": 2 * WIDTH,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}


def tiny_config(model_type):
    return _shrunken(transformers.CONFIG_MAPPING[model_type]())


def _shrunken(default):
    """It is built anew, so that the settings which follow from others are small too."""
    accepted = inspect.signature(type(default)).parameters
    values = {name: value for name, value in vars(default).items() if name in accepted}
    depth = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), None)
    small = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _shrunken(value)
        elif type(value) is int and name in _NUMBERS:
            small[name] = min(value, _NUMBERS[name])
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= WORDS:
            small[name] = WORDS - 1 - len(name) % 9  # no sample has the last ten
        elif value is None and name in _IF_NONE:
            small[name] = _IF_NONE[name]
        elif isinstance(value, list | tuple):
            if name in _LISTS:
                small[name] = value = [min(entry, _LISTS[name]) for entry in value]
            if len(value) == depth and depth > _LAYERS:  # one for each layer: keep two that differ
                small[name] = [value[0], next((entry for entry in value if entry != value[0]), value[0])]
    return type(default)(**small | _EXCEPTIONS.get(default.model_type, {}))
