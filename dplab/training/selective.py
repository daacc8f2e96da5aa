"""Selective checkpointing, as in torchtitan. `plan.code()` prints this function, so it uses nothing of dplab's."""

from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


def keep_every_other_product() -> Any:
    """And attention's result; the rest is computed again in backward."""
    products = {False: 0, True: 0}

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_product = operator.__name__.partition(".")[0] in ("mm", "addmm")
        products[context.is_recompute] += is_product
        keeps = products[context.is_recompute] % 2 if is_product else "scaled_dot_product" in operator.__name__
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
