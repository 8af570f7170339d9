"""`generate`: a transformers model's generation, with its decode step as a CUDA graph."""

import functools
import warnings
from typing import Any

import torch

from moekit.attachments import forward_hooks
from moekit.errors import MoEError, require_tensor
from moekit.generation.step import DecodeStep, NotCapturableError

# What transformers prepares for the forward pass of a text model. `DecodeStep` makes its own.
_PREPARED = {
    *("attention_mask", "position_ids", "cache_position"),
    *("cache", "past_key_values", "use_cache", "logits_to_keep"),
}
# Arguments that need transformers' own loop.
_OWN_LOOP = (
    *("assistant_model", "custom_generate", "synced_gpus", "tokenizer"),
    *("cache", "past_key_values", "cache_implementation", "position_ids"),
)
# The modules whose hooks do nothing in a decode step that a replay would miss.
_QUIET_HOOKS = {"moekit.checkpoints.installing", "transformers.utils.output_capturing"}


def generate(model: Any, input_ids: torch.Tensor, *, streamer: Any = None, **arguments: Any) -> Any:
    """`model.generate(input_ids, ...)`, with each decode step replayed as one CUDA graph.

    Nothing goes through `torch.compile`. On a GPU, a model or an argument that a graph cannot serve
    runs eagerly, with a warning that says why.

    Args:
        model: a transformers model, from `load_model` or `patch`.
        input_ids: `[batch, tokens]`, padded on the left if there is an `attention_mask`.
    """
    if not callable(getattr(model, "generate", None)):
        raise MoEError(f"model is a {type(model).__name__}; expected one that can generate")
    require_tensor("input_ids", input_ids, (torch.int64, torch.int32), ("batch", "tokens"))
    if can_capture(input_ids.device):
        try:
            _require_capturable(model, input_ids, arguments)
            loop = functools.partial(_decode, streamer)
            return model.generate(input_ids=input_ids, custom_generate=loop, **arguments)
        except NotCapturableError as reason:
            warnings.warn(f"moekit generates eagerly: {reason}", stacklevel=2)
    return model.generate(input_ids=input_ids, streamer=streamer, **arguments)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _require_capturable(model: Any, input_ids: torch.Tensor, arguments: dict[str, Any]) -> None:
    if given := [name for name in _OWN_LOOP if arguments.get(name) is not None]:
        raise NotCapturableError(f"{given[0]} was given")
    if any(parameter.device != input_ids.device for parameter in model.parameters()):
        raise NotCapturableError(f"the model is not all on {input_ids.device}")
    # A replay runs no Python, so `record_routing` would lose tokens with no error.
    for name, module in model.named_modules():
        if any(
            getattr(hook, "__module__", None) not in _QUIET_HOOKS for hook in forward_hooks(module)
        ):
            raise NotCapturableError(f"{name or 'the model'} has a forward hook")
    if model.config.is_encoder_decoder:
        raise NotCapturableError("the model has an encoder")
    attention = model.config.get_text_config()._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise NotCapturableError(f"{attention} takes no mask for a static cache")


def _decode(
    streamer: Any,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **prepared: Any,
) -> torch.Tensor:
    """transformers calls this in place of its loop, with everything else worked out."""
    config = generation_config
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise NotCapturableError(f"it decodes by {mode}")
    if config.return_dict_in_generate or config.prefill_chunk_size or not config.use_cache:
        raise NotCapturableError("return_dict_in_generate, prefill_chunk_size or use_cache is set")
    if others := [name for name in prepared.keys() - _PREPARED if prepared[name] is not None]:
        raise NotCapturableError(f"{min(others)} was given")
    prompt = input_ids.cpu()
    step = DecodeStep(model, input_ids, prepared.get("attention_mask"), config.max_length)
    if streamer is not None:
        streamer.put(prompt)
    padding = _padding(config)
    running = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    while True:
        scores = logits_processor(input_ids, step.logits.to(torch.float32, copy=True))
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens if padding is None else tokens.where(running, padding)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        running &= ~stopping_criteria(input_ids, None)
        # The next step starts before the host reads this one, so the GPU never waits for Python.
        report = torch.cat([tokens, running.any()[None]]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        if input_ids.shape[1] < config.max_length:
            step.advance(tokens)
        if copied is not None:
            copied.synchronize()
        if streamer is not None:
            streamer.put(report[:-1].clone())
        if not report[-1]:
            break
    if streamer is not None:
        streamer.end()
    return input_ids


def _padding(config: Any) -> int | None:
    """What follows a sequence's end while others go on. It is None if no token ends one."""
    if config.eos_token_id is None:
        return None
    padding = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return int(torch.as_tensor(padding).flatten()[0])
