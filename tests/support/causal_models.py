"""A tiny random model of each causal kind in transformers, and the runs on which it must agree with eager attention."""

import copy
import inspect
import re
from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tileway
from tileway.measure.accuracy import against_truth, assert_accurate

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, PROMPT, STEPS, DRAFT = 64, 7, 3, 3
MOST_PARAMETERS = 40_000_000

# A configuration gets each of these that it has. Windows and chunks are shorter than the runs.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "embedding_dim attention_hidden_size input_embedding_size output_embedding_size "
    "adapter_in_dim adapter_out_dim adapter_input_size",
    32: "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size dim_ff",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank global_head_dim swa_head_dim "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim o_lora_rank "
    "mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size "
    "state_size mamba_chunk_size chunk_size",
    5: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num linear_num_key_heads linear_num_value_heads linear_num_heads "
    "index_n_heads index_topk",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()} | {"is_decoder": True}
# What some kinds need besides, to be built or to use all of their attention.
SHARED_CACHE = {"num_kv_shared_layers": 2}
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 4},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {"shared_experts_intermediate_size": 32, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4},
    "ergo": {"first_dense_intermediate_size": 32},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": SHARED_CACHE | {"activation_sparsity_pattern": [0.95, 0.0] * 2, "intermediate_size": 32},
    "gemma4_text": SHARED_CACHE,
    "gemma4_unified_text": SHARED_CACHE,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}
# The kinds that no run here can judge, and why.
UNJUDGED = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "its default configuration fails its own validation",
    "gemma4_unified_assistant": "it takes another model's embeddings and cache, not tokens",
    "musicgen": "AutoModelForCausalLM gives its decoder the whole model's configuration, which it cannot read",
    "musicgen_melody": "as for musicgen",
}


def settings(config):
    """The arguments that make a tiny configuration from this default one."""
    own, accepted = vars(config), inspect.signature(type(config).__init__).parameters
    chosen = {name: SIZE_OF[name] for name in accepted if name in SIZE_OF and not isinstance(own.get(name), list)}
    if "sliding_window" in chosen and not own.get("sliding_window"):
        del chosen["sliding_window"]
    if "kv_lora_rank" in chosen:  # Latent attention has a key for each head.
        chosen |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in chosen}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in own.items():
        if name not in accepted:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            chosen[name] = settings(value) | {"model_type": value.model_type}
        elif re.search(r"token_(id|index)$", name) and value is not None:
            chosen[name] = None if name == "eos_token_id" else int(name != "pad_token_id")
        elif isinstance(value, list) and len(value) == depth and all(isinstance(x, (str, int)) for x in value):
            chosen[name] = (list(dict.fromkeys(value)) * 4)[:4]  # one layer of each sort
    return chosen | copy.deepcopy(CHANGES.get(config.model_type, {}))


def build(kind, attention):
    config_class = transformers.CONFIG_MAPPING[kind]
    chosen = settings(config_class())

    def model():
        config = config_class(**copy.deepcopy(chosen))
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)

    with torch.device("meta"):
        if (count := model().num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"the configuration still has {count:,} parameters")
    torch.manual_seed(0)
    built = model().eval()
    # Under the usual small weights attention is nearly uniform, and a gate of zeros hides it altogether.
    with torch.no_grad():
        for x in built.parameters():
            if x.is_floating_point():
                x.add_(torch.randn_like(x), alpha=0.08)
    return built


def tokens(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0))


def prefill(model):
    return model(input_ids=tokens(2, PROMPT), use_cache=False).logits


def generated(model, ids, is_padded=False, steps=STEPS, **options):
    mask = torch.ones_like(ids)
    mask[-1, : 3 * is_padded] = 0
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "eos_token_id": None}
    return torch.stack(model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=steps, **options).logits)


def looked_up(model, is_padded=False):
    """Every token is in the prompt, so whatever the model says, there is a draft to check."""
    ids = torch.arange(VOCABULARY + 6)[None] % VOCABULARY
    return generated(model, ids, is_padded, steps=5, prompt_lookup_num_tokens=DRAFT)


RUNS = {
    "prefill": prefill,
    "steps": lambda model: generated(model, tokens(2, PROMPT)),
    "left padding": lambda model: generated(model, tokens(2, PROMPT), True),
    "static cache": lambda model: generated(model, tokens(2, 4), cache_implementation="static"),
    "padded static cache": lambda model: generated(model, tokens(2, PROMPT), True, cache_implementation="static"),
    "prompt lookup": looked_up,
    "padded prompt lookup": lambda model: looked_up(model, True),
}


@contextmanager
def noting(failures, name):
    try:
        yield
    except Exception as error:  # noqa: BLE001 - whatever transformers raises is the reason to report
        failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


@torch.no_grad()
def compare(kind):
    """Returns the outcome, and why each run that eager attention cannot make fails. A disagreement raises."""
    tileway.integrations.transformers.register()
    failures, expected = {}, {}
    with noting(failures, "build"):
        eager = build(kind, "eager")
    if failures:
        return "not built", failures
    for name, run in RUNS.items():
        with noting(failures, name):
            torch.manual_seed(0)
            if not (logits := run(eager)).isfinite().all():
                raise FloatingPointError("the logits are not finite")
            expected[name] = logits
    if not expected:
        return "fails under eager", failures

    ours, checks = build(kind, "tileway"), []
    with patch.object(tileway, "decode_attention", wraps=tileway.decode_attention) as decode:
        for name, logits in expected.items():
            torch.manual_seed(0)
            try:
                checks.append(against_truth(name, RUNS[name](ours), logits, 1e-5))
            except ValueError as error:
                if not re.match(r'\w+ passes `\w+`, which attn_implementation="tileway" does not support', str(error)):
                    raise
                assert_accurate(checks)
                return "refused", {name: str(error).partition(",")[0]}
    assert_accurate(checks)
    return "matches" if decode.called else "matches without decode_attention", failures
