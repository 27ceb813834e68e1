"""The experts of DeepSeek-V3, which GLM-4.5 took over.

The first layers are dense. In the others, a sigmoid scores each expert, a bias steers the choice among them, and only
the best groups of experts may be chosen from. Every token also goes through the shared experts, which are one MLP.
"""

from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType

from nybble._models.conversion import limits
from nybble._models.conversion.architectures import common
from nybble._models.conversion.architectures.settings import (
    Check,
    Count,
    Derived,
    Flag,
    Header,
    Hyperparameters,
    Number,
    Row,
)
from nybble._models.conversion.architectures.tensors import Tensor, only_if
from nybble._models.conversion.fields import Fields


class _CountFromZero(Count):
    def checked(self, fields: Fields, key: str, default: Any) -> int:
        return fields.typed(key, int, f"an integer from 0 to {self.most}", default, lambda n: 0 <= n <= self.most)


class _GroupCount(_CountFromZero):
    def checked(self, fields: Fields, key: str, default: Any) -> int:
        """llama.cpp takes 0 for no groups, which is one group."""
        return max(super().checked(fields, key, default), 1)


class _IdleGroups(Row):
    """Choosing from all the groups is the same as having one, and llama.cpp takes only the latter."""

    def from_config(self, config: Fields, model: Hyperparameters) -> None:
        if model.groups_used == model.groups:
            model.groups = model.groups_used = 1

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        if model.groups == 1:
            model.groups_used = 1


class _Sigmoid(Row):
    """transformers' code has no other score, whatever a config's `scoring_func` says."""

    def __init__(self, is_default: bool) -> None:
        self._is_default = is_default

    def to_metadata(self, model: Hyperparameters) -> dict[str, Any]:
        return {"expert_gating_func": np.uint32(ExpertGatingFuncType.SIGMOID)}

    def from_metadata(self, header: Header, model: Hyperparameters) -> None:
        because = "transformers scores these experts with a sigmoid, and not as DeepSeek-V2 does"
        key, sigmoid = model.key("expert_gating_func"), int(ExpertGatingFuncType.SIGMOID)
        header.choice(key, sigmoid, required=not self._is_default, because=because)


def settings(*, sigmoid_is_default: bool) -> tuple[Row, ...]:
    """`sigmoid_is_default` says whether llama.cpp takes a sigmoid for a file that names no score."""
    return (
        _Sigmoid(sigmoid_is_default),
        _CountFromZero(
            "dense_layers", "first_k_dense_replace", "leading_dense_block_count", key_default=0, most=limits.LAYERS
        ),
        *common.expert_counts("num_local_experts", "n_routed_experts"),
        Count("expert_width", "moe_intermediate_size", "expert_feed_forward_length"),
        Count("shared_experts", "n_shared_experts", "expert_shared_count", most=limits.EXPERTS),
        Derived("shared_width", lambda m: m.shared_experts * m.expert_width),
        Number("expert_gain", "routed_scaling_factor", "expert_weights_scale", key_default=1.0),
        Flag("normalizes", "norm_topk_prob", "expert_weights_norm", default=False),
        _GroupCount("groups", "n_group", "expert_group_count", key_default=1, most=limits.EXPERTS),
        Check(
            "groups",
            lambda m: m.experts % m.groups == 0 and m.groups < m.experts,
            lambda m: f"a number of equal groups of two or more among the {m.experts} experts",
        ),
        _GroupCount("groups_used", "topk_group", "expert_group_used_count", key_default=1, most=limits.EXPERTS),
        _IdleGroups(),
        Check("groups_used", lambda m: m.groups_used <= m.groups, lambda m: f"at most the {m.groups} groups"),
        Check(
            "experts_used",
            lambda m: m.experts_used <= m.groups_used * m.experts // m.groups,
            lambda m: f"at most the {m.groups_used * m.experts // m.groups} experts that n_group and topk_group leave",
        ),
    )


FEED_FORWARD = (
    *only_if(lambda m, layer: layer < m.dense_layers, *common.gated_mlp()),
    *only_if(
        lambda m, layer: layer >= m.dense_layers,
        Tensor("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", ("experts",)),
        *common.routed_experts("expert_width"),
        *common.gated_mlp("mlp.shared_experts", "shared_width", suffix="_shexp"),
    ),
)
