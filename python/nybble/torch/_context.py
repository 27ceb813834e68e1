"""Keeps a loaded model within the lengths for which its file describes it."""

import torch


def refuse_positions_past_context(
    rotary: torch.nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, torch.Tensor]
) -> None:
    """A hook for the rotary embedding, which sees each token's position with a cache and without.

    Other converters, and nybble 0.1.0, drop a sliding window and dynamic rope scaling without a trace. Past the
    context, a model that had either would compute something else than its original.
    """
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    context: int = rotary.config.max_position_embeddings  # type: ignore[union-attr, assignment]
    fits = (positions < context).all()
    message = (
        "the sequence is longer than the file's context_length, and the file does not say how the original goes on "
        "from there; convert the original again with nybble, or raise model.config.max_position_embeddings if it has "
        "neither a sliding window nor dynamic rope scaling"
    )
    if torch.compiler.is_compiling():
        torch._assert_async(fits, message)
    elif not fits:
        raise ValueError(f"position {int(positions.max())} is past the context of {context} tokens: {message}")
