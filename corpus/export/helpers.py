"""Functions that printed torch code calls where torch has no op of the same meaning.

Their source is copied into the repros that need them, so they use nothing but torch.
"""

import math

import torch


def safe_divisor(divisor: torch.Tensor) -> torch.Tensor:
    """On a CPU, integer division traps on 0, and on -1 under the lowest integer."""
    return torch.where((divisor == 0) | (divisor == -1), 1, divisor)


def int_div(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return torch.where(divisor == -1, -dividend, torch.div(dividend, safe_divisor(divisor), rounding_mode="trunc"))


def logical_right_shift(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return torch.where(count == 0, x, ((x >> 1) & torch.iinfo(x.dtype).max) >> (count - 1))


def reshape(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Unlike torch's, this takes -1 beside a 0."""
    return x.reshape([max(size, 0) for size in shape] if math.prod(shape) == 0 else shape)


def pad(x: torch.Tensor, widths: list[int], value: torch.Tensor) -> torch.Tensor:
    """Unlike torch's, this may crop past the far end, and keeps all 64 bits of an integer value."""
    for pair in range(len(widths) // 2):
        dim, left, right = x.ndim - 1 - pair, widths[2 * pair], widths[2 * pair + 1]
        before, after = (value.expand(*x.shape[:dim], max(width, 0), *x.shape[dim + 1 :]) for width in (left, right))
        x = torch.cat([before, x, after], dim).narrow(dim, max(-left, 0), x.shape[dim] + left + right)
    return x


def at_least_one(x: torch.Tensor, dims: list[int], identity: float) -> torch.Tensor:
    """torch takes no maximum or minimum of nothing, so an empty `x` becomes the identity."""
    if all(x.shape[dim] for dim in dims):
        return x
    return x.new_full([1 if dim in dims else size for dim, size in enumerate(x.shape)], identity)


def erfcinv(x: torch.Tensor) -> torch.Tensor:
    quantile: torch.Tensor = torch.special.ndtri(x.double() / 2)
    return (-quantile / math.sqrt(2)).to(x.dtype)


def erfinv(x: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch's loses digits toward -1 and 1."""
    return torch.where(x.abs() > 0.5, erfcinv(1 - x.abs()).copysign(x), x.erfinv())


def renormalized(rows: torch.Tensor, limit: torch.Tensor, order: float) -> torch.Tensor:
    """What torch's embedding does for a max_norm, but without writing to the table."""
    if not rows.numel():
        return rows
    norm = rows.abs().amax(-1, True) if order == math.inf else (rows.abs() ** order).sum(-1, True) ** (1 / order)
    return rows * torch.where(norm > limit, limit / (norm + 1e-7), 1)


def scattered(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str = "") -> torch.Tensor:
    """Unlike torch's, this takes an index of one axis or none for whole slices, and a 0-d `src`."""
    if index.ndim != x.ndim:
        column = index.reshape([index.numel() if at == dim else 1 for at in range(x.ndim)])
        index = column.expand([-1 if at == dim else size for at, size in enumerate(x.shape)])
    x, src = x.contiguous(), src if src.ndim else src.expand(index.shape)
    if reduce and not index.shape[1:] == src.shape[1:] == x.shape[1:]:
        index = index.contiguous()  # on a CPU, torch takes an expanded one to cover whole rows
    if reduce == "sum":  # on a GPU, scatter_reduce takes no complex numbers
        return x.scatter_add(dim, index, src)
    return x.scatter_reduce(dim, index, src, reduce) if reduce else x.scatter(dim, index, src)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    """The output, each query's log-sum-exp, and zeros for the generator's state."""
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if causal else scores
    output = torch.nn.functional.dropout(scores.softmax(-1), dropout) @ value.to(wide)
    state = torch.zeros((), dtype=torch.int64, device=query.device)
    return output.to(query.dtype), scores.logsumexp(-1), state, state


def attention_gradients(
    incoming: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    normalizer: torch.Tensor,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, ...]:
    """Of the query, the key and the value. Dropout draws a mask of its own, which is not the forward call's."""
    dtype, scale = query.dtype, query.shape[-1] ** -0.5 if scale is None else scale
    incoming, query, key, value = (each.to(normalizer.dtype) for each in (incoming, query, key, value))
    weights = (query @ key.mT * scale - normalizer[..., None]).exp()
    weights = weights.tril() if causal else weights
    kept = torch.nn.functional.dropout(weights, dropout)
    of_scores = (kept * (incoming @ value.mT) - weights * (incoming * output).sum(-1, keepdim=True)) * scale
    return (of_scores @ key).to(dtype), (of_scores.mT @ query).to(dtype), (kept.mT @ incoming).to(dtype)
