"""`attn_implementation="tileway"` in small random models of the real package, against their own eager attention."""

import copy
import functools
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import tileway
from support.routes import DEVICE, only
from support.tensors import indices, noise
from tileway.integrations.transformers import attention, masks, pages
from tileway.measure.accuracy import against_truth, assert_accurate, relative_error
from tileway.ops.decode import decode_attention

transformers = pytest.importorskip("transformers")

LAYERS, PROMPT, STEPS, WINDOW = 2, 6, 6, 8  # the window fills up during the steps
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "head_dim": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {"hidden_size": 96},
    "mistral": {"sliding_window": 4},
    "gemma2": HYBRID | {"hidden_size": 96, "attn_logit_softcapping": 1.0},
    "gemma3_text": HYBRID | {"hidden_size": 96},
    "gpt_oss": HYBRID | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64},
}
PADDINGS = {
    "left": [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1], [0, 0, 1, 1, 1, 1]],
    "right_and_holes": [[1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 1], [0, 1, 1, 0, 1, 1]],
    "none": None,
}


@pytest.fixture(autouse=True)
def decode():
    """Counts the calls of `decode_attention`, which still run."""
    tileway.integrations.transformers.register()
    with patch.object(tileway, "decode_attention", wraps=tileway.decode_attention) as spy:
        yield spy


def pair(kind, *, factory=transformers.AutoModelForCausalLM, sizes=SIZES, **changes):
    """The same weights under our attention and under eager."""
    models = []
    for name in ("tileway", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | MODELS.get(kind, {}) | changes))
        models.append(factory.from_config(config, attn_implementation=name).eval())
    return models


def tokens(length=PROMPT + STEPS, batch=3):
    return torch.randint(2, 64, (batch, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model, padding, cache_kind, chunk=1):
    """Those of the prompt's real tokens, and of each later step. The tokens are fixed, so no tie can part two runs."""
    ids, config = tokens().to(model.device), model.config
    mask = torch.ones_like(ids)
    if padding is not None:
        mask[:, :PROMPT] = torch.tensor(padding)
    is_static = cache_kind == "static"
    cache = transformers.StaticCache(config, 16) if is_static else transformers.DynamicCache(config=config)
    ends = range(PROMPT, PROMPT + STEPS + 1, chunk)
    steps = [
        model(ids[:, start:end], None if padding is None else mask[:, :end], None, cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(steps, dim=1)[mask.bool()]


def assert_close(got, expected):
    """Both are fp32, summed in other orders."""
    assert_accurate([against_truth("logits", got, expected, 1e-5)])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_every_step_is_decoded_and_equals_eager(kind, padding, cache, decode):
    assert_close(*(logits(model, PADDINGS[padding], cache) for model in pair(kind)))
    assert decode.call_count == LAYERS * STEPS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right_and_holes"])
@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_steps_of_several_tokens(kind, padding, cache, decode):
    assert_close(*(logits(model, PADDINGS[padding], cache, chunk=3) for model in pair(kind)))
    assert decode.call_count == LAYERS * STEPS // 3
    if kind != "llama4_text":  # Neither chunks nor padding can be told to one call with three tokens a sequence.
        assert {call.args[0].shape[:2] for call in decode.call_args_list} == {(3, 3) if padding == "none" else (9, 1)}


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
@torch.no_grad()
def test_new_tokens_may_be_padding(kind, decode):
    def draft(model):
        model(tokens(PROMPT), None, None, cache := transformers.DynamicCache(config=model.config))
        return model(tokens(3), mask, None, cache).logits

    mask = torch.tensor([[1] * PROMPT + new for new in ([1, 0, 1], [0, 1, 1], [1, 0, 0])])
    assert_close(*map(draft, pair(kind)))
    assert decode.call_count == LAYERS


def generated_logits(model, ids, **options):
    output = model.generate(ids, max_new_tokens=STEPS, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


@pytest.mark.parametrize("drafter", ["prompt_lookup_num_tokens", "assistant_model"])
def test_generate_checks_drafts_on_decode_attention(drafter, decode):
    ids, assistant = torch.arange(2, 70)[None] % 62 + 2, pair("llama", initializer_range=0.3)[1]
    assistant.generation_config.assistant_confidence_threshold = 0
    option = {drafter: assistant if drafter == "assistant_model" else 3}
    assert_close(*(generated_logits(model, ids, **option) for model in pair("gemma2")))
    assert max(call.args[0].shape[:2].numel() for call in decode.call_args_list) > 1


@pytest.mark.parametrize("cache", [{"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=str)
def test_a_model_that_drops_queries_unless_its_attention_is_named_sdpa(cache):
    """Gemma 4 runs the layers that share a cache on the last tokens alone."""
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": HYBRID["layer_types"] * 2}
    sizes |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 16, "head_dim": 16}
    ids = torch.tensor([[5, 6, 7, 8, 9, 5, 6]])
    assert_close(*(generated_logits(model, ids, **cache) for model in pair("gemma4_text", **sizes)))


def mask_for(kind, queries, keys, **arguments):
    arguments = {
        "mask_function": transformers.masking_utils.causal_mask_function,
        "q_offset": keys - queries,
    } | arguments
    config = transformers.AutoModelForCausalLM._model_mapping[transformers.CONFIG_MAPPING[kind]].config_class()
    return masks.create(config=config, batch_size=1, q_length=queries, kv_length=keys, **arguments)


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "gpt_oss"])
def test_sdpa_gets_no_mask_for_a_prompt_without_padding(kind):
    x = torch.randn(1, 2, 5, 8)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with patch.object(torch.nn.functional, "scaled_dot_product_attention", wraps=sdpa) as spy:
        attention(torch.nn.Identity(), x, x, x, mask_for(kind, 5, 5))
    assert (spy.call_args.kwargs["attn_mask"], spy.call_args.kwargs["is_causal"]) == (None, True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_causal_mask_that_is_rewritten_is_taken_for_what_it_holds(kind, mode):
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 9, 8)
    with mode():
        mask = mask_for(kind, 3, 9)
        assert masks.causal_note(mask) == masks.Causal()
        mask[..., 2] = False if kind == "llama" else -1.5
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, mask).transpose(1, 2)
        assert_close(attention(torch.nn.Identity(), q, k, k, mask)[0], expected)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("drafted", "dim", "expected"), [(4, 64, [4]), (17, 96, [17]), (33, 64, []), (4, 4, [])])
def test_a_draft_on_a_gpu_reads_no_value_and_takes_a_fast_route(drafted, dim, expected, is_padded, is_static, decode):
    """A meta tensor has no values. These stand for a GPU's."""
    padding = torch.ones(1, 50, dtype=torch.bool, device="meta") if is_padded else None
    offset = torch.tensor(50 - drafted, device="meta") if is_static else 50 - drafted
    # With a static cache, transformers' own test of whether to skip the mask reads the offset, as it does for SDPA.
    options = {"attention_mask": padding, "q_offset": offset, "allow_is_causal_skip": not is_static, "device": "meta"}
    q, k = (torch.empty(1, 2, length, dim, dtype=torch.bfloat16, device="meta") for length in (drafted, 50))
    decode.side_effect = lambda q, *_, **__: torch.empty_like(q)
    with patch.object(torch.Tensor, "is_cuda", True):
        out, _ = attention(torch.nn.Identity(), q, k, k, mask_for("llama", drafted, 50, **options))
    assert out.shape == (1, drafted, 2, dim)
    assert [call.args[0].shape[0 if is_padded else 1] for call in decode.call_args_list] == expected


@pytest.mark.parametrize("mask", [None, "gpt_oss"])
@pytest.mark.parametrize("has_autocast", [False, True])
@pytest.mark.parametrize(
    "option", [{"s_aux": torch.zeros(2).half()}, {"output_attentions": True}], ids=["sinks", "weights"]
)
def test_products_beyond_fp16(option, has_autocast, mask):
    """Later keys score more than the least fp16 could take away, and are still hidden."""
    q, k, v = torch.full((1, 2, 4, 64), 35.0), torch.full((1, 2, 4, 64), 35.0), torch.randn(1, 2, 4, 64).half().float()
    k[:, :, 3] = 500
    mask = mask and mask_for(mask, 4, 4, dtype=torch.float16).clone()
    with torch.autocast("cpu", torch.float16, enabled=has_autocast):
        out, _ = attention(torch.nn.Identity(), *(x if has_autocast else x.half() for x in (q, k, v)), mask, **option)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    assert_accurate([against_truth("out", out, expected, torch.finfo(torch.float16).eps)])


def test_an_exported_prompt_may_have_any_length():
    class Layer(torch.nn.Module):
        def forward(self, q, k, mask):
            return attention(self, q, k, k, mask)[0]

    def inputs(length):
        return torch.randn(1, 2, length, 8), torch.randn(1, 2, 80, 8), torch.rand(1, 1, length, 80) < 0.9

    length = {2: torch.export.Dim("length", min=2, max=70)}
    program, longer = torch.export.export(Layer(), inputs(4), dynamic_shapes=(length, None, length)), inputs(60)
    assert_close(program.module()(*longer), Layer()(*longer))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generate(kind, options, decode):
    inputs = {"input_ids": tokens(PROMPT), "attention_mask": torch.tensor(PADDINGS["left"])}
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=STEPS, **options) for model in pair(kind)))
    assert decode.call_count == LAYERS * (STEPS - 1)


@pytest.mark.parametrize(("q_offset", "kv_offset", "keys"), [(6, 0, 7), (4, 0, 7), (6, 2, 5), (6, 0, 9)])
@pytest.mark.parametrize("window", [None, 3, 7])
def test_a_steps_mask_is_the_one_that_transformers_makes(q_offset, kv_offset, keys, window):
    from transformers import masking_utils

    from tileway.integrations.transformers import masks

    padding = torch.tensor([[1] * 7, [0, 0, 1, 1, 0, 1, 1]]).bool()
    pattern = (
        masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    )
    sizes = {"batch_size": 2, "q_length": 1, "kv_length": keys, "q_offset": q_offset, "kv_offset": kv_offset}
    ours, theirs = (
        make(**sizes, mask_function=pattern, attention_mask=padding) for make in (masks.create, masking_utils.sdpa_mask)
    )
    assert torch.equal(ours, theirs)
    assert ours.data_ptr() != padding.data_ptr()


def test_the_cache_is_read_in_place_by_indices_derived_once_a_step(decode):
    ours, _ = pair("llama")
    cache, mask = transformers.StaticCache(ours.config, 16), torch.tensor([[*row, 1] for row in PADDINGS["left"]])
    with torch.no_grad():
        ours(tokens(PROMPT), mask[:, :-1], None, cache)
        ours(tokens(1), mask, None, cache)
    first, second = decode.call_args_list
    assert first.kwargs["lengths"].tolist() == [7, 2, 5]
    assert (first.kwargs["page_table"][:, 0] % 32).tolist() == [0, 5, 2]
    assert second.kwargs["page_table"] is first.kwargs["page_table"]
    assert [x.data_ptr() for x in second.args[1:]] == [
        cache.layers[1].keys.data_ptr(),
        cache.layers[1].values.data_ptr(),
    ]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generate_derives_indices_at_most_once_a_step_in_inference_mode_too(padding, cache):
    inputs = {"input_ids": tokens(PROMPT), "attention_mask": torch.tensor(PADDINGS[padding] or [[1] * PROMPT] * 3)}
    options, (ours, eager) = {"max_new_tokens": 3, "cache_implementation": cache}, pair("llama")
    with torch.inference_mode(), patch.object(pages, "_derive", wraps=pages._derive) as derive:
        assert torch.equal(ours.generate(**inputs, **options), eager.generate(**inputs, **options))
    assert derive.call_count <= 2


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_step_reads_no_value_on_the_host(kind):
    """A meta tensor has none, so this needs no GPU."""
    mask = masks.create(
        config=pair(kind)[0].config,
        batch_size=2,
        q_length=1,
        kv_length=9,
        q_offset=8,
        device="meta",
        attention_mask=torch.ones(2, 9, dtype=torch.bool, device="meta"),
    )
    assert masks.only_hides(mask)
    assert pages.visible_keys(mask, 2, 18, 0).page_table.shape == (2, 9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_boolean_mask_that_is_rewritten_between_steps(mode, decode):
    ours, eager = pair("llama")
    with mode():
        caches = [transformers.StaticCache(ours.config, 8) for _ in range(2)]
        mask = torch.zeros(3, 1, 1, 8, dtype=torch.bool)
        for step, ids in enumerate(tokens(8).split(1, dim=1)):
            mask[..., :step], mask[..., step] = torch.rand(3, 1, 1, step) < 0.5, True
            expected = eager(ids, mask.float().log(), None, caches[1]).logits
            assert_close(ours(ids, mask, None, caches[0]).logits, expected)
    assert decode.call_count == LAYERS * 8


@pytest.mark.parametrize("heads", [1, 6])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@torch.no_grad()
def test_a_mask_of_biases_is_added(kind, heads, decode):
    def step(model):
        model(tokens(PROMPT), None, None, cache := transformers.DynamicCache())
        return model(tokens(1), bias, None, cache).logits

    bias = torch.randn(3, heads, 1, PROMPT + 1)
    assert_close(*map(step, pair(kind)))
    assert not decode.called


@pytest.mark.parametrize("length", [1, PROMPT])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_gradients(kind, length):
    def gradients(model):
        model(tokens(length)).logits.square().mean().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    assert_close(*map(gradients, pair(kind)))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_dropout(kind):
    """With every weight dropped, there is no chance left."""
    assert_close(*(model.train()(tokens(1)).logits for model in pair(kind, attention_dropout=1.0)))


@torch.no_grad()
def test_attention_weights_on_request():
    got, expected = (model(tokens(), output_attentions=True).attentions for model in pair("llama"))
    assert_close(torch.stack(got), torch.stack(expected))


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_bidirectional_and_cross_attention(kind, decode):
    sizes = {"vocab_size": 64, "d_model": 32, "num_attention_heads": 2, "decoder_start_token_id": 1}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.2}
    sizes |= {"num_layers": 2, "d_ff": 32}
    inputs = {"input_ids": tokens(PROMPT), "attention_mask": torch.tensor(PADDINGS["right_and_holes"])}
    got, expected = (
        torch.stack(model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits)
        for model in pair(kind, factory=transformers.AutoModelForSeq2SeqLM, sizes=sizes)
    )
    assert_close(got, expected)
    assert decode.called == (kind == "bart")  # T5 adds a position bias


@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_a_model_with_attention_of_its_own_gets_the_mask_that_it_expects(padded):
    mask = torch.tensor(PADDINGS["left"]) if padded else None
    models = pair("bloom", sizes={"vocab_size": 64, "hidden_size": 32, "initializer_range": 0.2})
    assert torch.equal(*(model(tokens(PROMPT), attention_mask=mask).logits for model in models))


@torch.no_grad()
def test_a_model_that_picks_its_attention_class_by_name_keeps_its_own(decode):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_layers": 2, "attention_types": [[["global", "local"], 1]]}
    mask = torch.tensor(PADDINGS["left"])
    assert torch.equal(*(model(tokens(PROMPT), attention_mask=mask).logits for model in pair("gpt_neo", sizes=sizes)))
    assert not decode.called


def test_registering_again_wraps_nothing_again():
    check = transformers.PreTrainedModel.get_correct_attn_implementation
    tileway.integrations.transformers.register()
    assert transformers.PreTrainedModel.get_correct_attn_implementation is check


def test_autocast_leaves_the_cache_a_view(decode):
    ours, eager = pair("llama")
    truth = logits(eager, PADDINGS["left"], "dynamic")
    with torch.autocast("cpu"):
        got, yardstick = (logits(model, PADDINGS["left"], "dynamic") for model in (ours, eager))
    assert relative_error(got, truth) <= 2 * relative_error(yardstick, truth)
    assert decode.call_args.args[1].dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_compiled_step_is_one_graph(kind):
    def backend(graph, _):
        counts.append(sum("decode_attention" in str(node.target) for node in graph.graph.nodes))
        return graph

    def forward(input_ids, **inputs):
        return (compiled if input_ids.shape[1] == 1 else prefill)(input_ids, **inputs)

    tileway.decode_attention = decode_attention  # dynamo cannot trace the spy, whose fixture undoes this too
    (ours, eager), counts = pair(kind, experts_implementation="batched_mm"), []
    prefill, compiled = ours.forward, torch.compile(ours.forward, backend=backend, fullgraph=True)
    ours.forward = functools.wraps(prefill)(forward)
    inputs = {"input_ids": tokens(PROMPT), "attention_mask": torch.tensor(PADDINGS["right_and_holes"])}
    options = {"max_new_tokens": 2, "cache_implementation": "static"}
    assert torch.equal(ours.generate(**inputs, **options), eager.generate(**inputs, **options))
    assert counts == [LAYERS]


def test_a_model_that_needs_another_kernel_is_refused():
    x = torch.zeros(1, 1, 1, 64)
    with pytest.raises(ValueError, match=r'Identity passes `indices`.*attn_implementation="eager"'):
        transformers.AttentionInterface()["tileway"](torch.nn.Identity(), x, x, x, None, indices=torch.zeros(1))


def test_the_host_is_imported_only_by_register_and_named_if_missing():
    program = (
        "import sys, tileway; ours = tileway.integrations.transformers; assert 'transformers' not in sys.modules; "
        "sys.modules['transformers'] = None; ours.register()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert 'needs transformers 5 or later: pip install "transformers>=5"' in done.stderr.splitlines()[-1]


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_as_accurate_as_eager(kind, padding, cache, dtype, chunk=1, **changes):
    """The accuracy rule, for a whole model on the GPU. The truth is fp32: in fp64, eager's mask gives padding NaN."""
    ours, eager = pair(kind, **changes)
    truth = logits(eager.to(dtype).float(), padding, cache, chunk)
    got, yardstick = (logits(model.to(DEVICE, dtype), padding, cache, chunk) for model in (ours, eager))
    assert_accurate([against_truth("logits", got, truth, max(2 * relative_error(yardstick, truth), 1e-5))])


@pytest.mark.gpu
@only("cubin")
@pytest.mark.parametrize(
    ("padding", "cache"), [("left", "dynamic"), ("right_and_holes", "static"), ("none", "dynamic")]
)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_on_the_gpu(kind, padding, cache, route, decode):
    assert_as_accurate_as_eager(kind, PADDINGS[padding], cache, torch.bfloat16)
    assert decode.call_count == LAYERS * STEPS
    args, kwargs = decode.call_args
    assert tileway.explain(decode_attention, *args, **kwargs).notes == ()  # no copy


@pytest.mark.gpu
@only("cubin")
@pytest.mark.parametrize(("padding", "cache"), [("left", "dynamic"), ("none", "static"), ("none", "dynamic")])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_drafts_on_the_gpu(kind, padding, cache, route, decode):
    assert_as_accurate_as_eager(kind, PADDINGS[padding], cache, torch.bfloat16, chunk=3)
    assert decode.call_count == LAYERS * STEPS // 3


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.bfloat16, 44)], ids=str)
def test_what_no_fast_route_takes_is_left_to_torch(dtype, dim, decode):
    assert_as_accurate_as_eager("gemma2", PADDINGS["left"], "dynamic", dtype, head_dim=dim)
    assert not decode.called


@pytest.mark.gpu
@only("cubin")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_host_never_waits(kind, route, decode):
    def step():
        mask = masks.create(config=config, batch_size=3, q_length=1, kv_length=6, q_offset=5, **inputs)
        return tileway.integrations.transformers.attention(torch.nn.Identity(), q, k, v, mask, s_aux=sinks)[0]

    config, sinks = pair(kind)[0].config, noise(6)
    inputs = {"attention_mask": indices(PADDINGS["right_and_holes"], torch.bool), "device": DEVICE}
    q, k, v = noise(3, 6, 1, 64), noise(3, 2, 6, 64), noise(3, 2, 6, 64)
    expected = step()
    with no_sync():
        got = step()
    assert torch.equal(got, expected)
    assert decode.call_count == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right_and_holes"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_layers_that_share_a_plan_equal_eager(kind, padding, cache):
    tileway.decode_attention = decode_attention  # every layer would call the spy, whose fixture undoes this too
    assert_close(*(logits(model, PADDINGS[padding], cache) for model in pair(kind, num_key_value_heads=3)))
