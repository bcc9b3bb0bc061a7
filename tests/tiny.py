"""Tiny random models of many families, with a byte-level ChatML tokenizer."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import workbench as wb

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STOP = 1
WORDS = 258

_COMMON = dict(
    vocab_size=WORDS,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=1024,
    initializer_range=0.15,  # Large enough that a wrong mask or position shows.
    bos_token_id=None,
    eos_token_id=STOP,
    pad_token_id=STOP,
)
_GQA = dict(num_key_value_heads=2, head_dim=8)
_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_LINEAR = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
_MIXED = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])

# name: (model type, settings)
FAMILIES = {
    "llama": ("llama", _GQA | dict(tie_word_embeddings=True)),
    "llama_eager": ("llama", _GQA | dict(attn_implementation="eager")),
    "llama_dynamic_rope": (
        "llama",
        _GQA | dict(rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)),
    ),
    "qwen2": ("qwen2", dict(num_key_value_heads=2)),
    "qwen3": ("qwen3", _GQA),
    "qwen3_moe": ("qwen3_moe", _GQA | _MOE),
    "phi3": ("phi3", dict(num_key_value_heads=2)),
    "phi3_longrope": (
        "phi3",
        dict(
            num_key_value_heads=2,
            original_max_position_embeddings=256,
            rope_parameters=dict(
                rope_type="longrope",
                rope_theta=1e4,
                short_factor=[1.0] * 4,
                long_factor=[4.0] * 4,
                original_max_position_embeddings=256,
            ),
        ),
    ),
    "olmo2": ("olmo2", dict(num_key_value_heads=2)),
    "opt": ("opt", dict(ffn_dim=48, word_embed_proj_dim=16, init_std=0.15)),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "falcon": ("falcon", {}),
    "granite": ("granite", dict(num_key_value_heads=2, logits_scaling=4.0)),
    "cohere": ("cohere", dict(num_key_value_heads=2, logit_scale=0.5)),
    "mistral": ("mistral", _GQA | dict(sliding_window=6)),
    "gemma2": ("gemma2", _GQA | _MIXED | dict(final_logit_softcapping=2.0)),
    "gemma2_eager": (
        "gemma2",
        _GQA | _MIXED | dict(attn_logit_softcapping=0.05, attn_implementation="eager"),
    ),
    "gemma3": ("gemma3_text", _GQA | _MIXED),
    "falcon_alibi": ("falcon", dict(alibi=True)),
    "bloom": ("bloom", {}),
    "mpt": ("mpt", dict(max_seq_len=1024)),
    "gpt_neo": (
        "gpt_neo",
        dict(attention_types=[[["global", "local"], 1]], num_layers=2, window_size=6),
    ),
    "lfm2": ("lfm2", dict(num_key_value_heads=2, layer_types=["conv", "full_attention"])),
    "qwen3_next": ("qwen3_next", _GQA | _MOE | _LINEAR | dict(shared_expert_intermediate_size=16)),
    "qwen3_5": ("qwen3_5_text", _GQA | _LINEAR),
}


def tiny_tokenizer(template=CHATML):
    specials = ["<|im_start|>", "<|im_end|>"]
    words = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def tiny_model(family="llama", seed=0, **settings):
    kind, own = FAMILIES[family]
    settings = _COMMON | own | settings
    attention = settings.pop("attn_implementation", None)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(kind, **settings)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def tiny_policy(family="llama", **options):
    options = dict(max_new_tokens=8, seed=0) | options
    return wb.TransformersWrapper(tiny_model(family), tiny_tokenizer(), **options)


def plain_log_probs(model, tokens, temperature=1.0):
    """The oracle: one row through the stock model. The first token gets 0."""
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float() / temperature
    return torch.cat([torch.zeros(1), logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]])
