"""The operators that only CUDA has, written from PyTorch's documentation and source, with the checks that it makes.

One that is not here raises.
"""

import torch

from standin.device import card, note, quietly

_aten = torch.library.Library("aten", "IMPL")


def _one_launch(function):
    def kernel(*arguments, **options):
        tensors = [x for x in [*arguments, *options.values()] if isinstance(x, torch.Tensor)]
        assert all(x.is_cuda for x in tensors), f"{function.__name__}: a tensor is not on the device"
        note(function.__name__)
        with quietly():
            results = function(*map(_on_host, arguments), **{name: _on_host(x) for name, x in options.items()})
            return tuple(x if x is None else x.to("cuda") for x in results)

    _aten.impl(function.__name__, kernel, "CUDA")


def _on_host(value):
    """With the same strides, which a kernel may check."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_like(value, device="cpu").copy_(value)


# FlashAttention 2, in its form for sequences of unlike lengths


def _check_flash(q, k, v, q_offsets, k_offsets):
    if card.major < 8:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert q.dtype == k.dtype == v.dtype in (torch.bfloat16, torch.float16), "it takes only fp16 and bf16"
    assert q_offsets.dtype == k_offsets.dtype == torch.int32 and len(q_offsets) == len(k_offsets) > 1
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q_offsets[-1] == len(q), "the kernel would leave rows unwritten"


def _sequences(q, k, v, q_offsets, k_offsets, most_q, most_k, causal, scale, left, right, used=None):
    """For each: its queries' and keys' places, those three with the heads first, and the masked scores."""
    _check_flash(q, k, v, q_offsets, k_offsets)
    if used is None:
        assert k_offsets[-1] == len(k), "the kernel would leave rows unwritten"
        used = k_offsets.diff()
    assert used.dtype == torch.int32 and used.shape == (len(q_offsets) - 1,), "seqused_k"
    left, right = (2**31 if bound in (None, -1) else bound for bound in (left, 0 if causal else right))
    starts = zip(q_offsets.tolist(), q_offsets[1:].tolist(), k_offsets.tolist(), used.tolist(), strict=False)
    for first_query, end_query, first_key, key_count in starts:
        if first_query == end_query:
            continue
        assert first_key + key_count <= len(k), "illegal memory access: keys past the end"
        assert end_query - first_query <= most_q and key_count <= most_k
        rows, keys = slice(first_query, end_query), slice(first_key, first_key + key_count)
        its_q = q[rows].float().transpose(0, 1)
        its_k, its_v = (x[keys].float().repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(0, 1) for x in (k, v))
        ahead = torch.arange(-key_count, 0) - torch.arange(first_query - end_query, 0)[:, None]  # from the bottom right
        scores = its_q @ its_k.mT * (scale or q.shape[2] ** -0.5)
        yield rows, keys, its_q, its_k, its_v, scores.masked_fill((ahead > right) | (-ahead > left), -torch.inf)


@_one_launch
def _flash_attention_forward(q, k, v, q_offsets, k_offsets, most_q, most_k, dropout, causal, debug, **options):
    assert not dropout and options.get("block_table") is None, "not written"
    how = map(options.get, ["scale", "window_size_left", "window_size_right", "seqused_k"])
    out, logsumexp = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, _, _, _, its_v, scores in _sequences(q, k, v, q_offsets, k_offsets, most_q, most_k, causal, *how):
        out[rows] = (scores.softmax(-1) @ its_v).transpose(0, 1)
        logsumexp[:, rows] = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=torch.inf)  # of a query with no key
    random_state = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return out, logsumexp, *random_state, q.new_empty(0)


@_one_launch
def _flash_attention_backward(dout, q, k, v, out, logsumexp, q_offsets, k_offsets, most_q, most_k, *more, **options):
    assert dout.dtype == out.dtype == q.dtype and logsumexp.dtype == torch.float32 and logsumexp.is_contiguous()
    if torch.are_deterministic_algorithms_enabled():  # it only warns, and is not deterministic, if that is allowed
        assert not torch.is_deterministic_algorithms_warn_only_enabled(), "it would not be deterministic"
    causal, scale = more[1], options.get("scale") or q.shape[2] ** -0.5
    how = (
        q_offsets,
        k_offsets,
        most_q,
        most_k,
        causal,
        scale,
        *map(options.get, ["window_size_left", "window_size_right"]),
    )
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for rows, keys, its_q, its_k, its_v, scores in _sequences(q, k, v, *how):
        shares, its_dout = (scores - logsumexp[:, rows, None]).exp(), dout[rows].float().transpose(0, 1)
        along_output = (its_dout * out[rows].transpose(0, 1)).sum(-1, keepdim=True)
        dscores = scale * shares * (its_dout @ its_v.mT - along_output)
        dq[rows] = (dscores @ its_k).transpose(0, 1)
        for total, by_head in [(dk, dscores.mT @ its_q), (dv, shares.mT @ its_dout)]:
            total[keys] = by_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


# RMSNorm


@_one_launch
def _fused_rms_norm(x, shape, weight, eps):
    assert len(shape) == 1 and (weight is None or weight.dtype == x.dtype)
    inverse = (x.float().square().mean(-1, keepdim=True) + (2**-23 if eps is None else eps)).rsqrt()
    return (x * inverse * (1 if weight is None else weight)).to(x.dtype).contiguous(), inverse


@_one_launch
def _fused_rms_norm_backward(dy, x, shape, inverse, weight, wanted):
    unit, dunit = x * inverse, dy.float() * (1 if weight is None else weight)
    dx = inverse * (dunit - unit * (dunit * unit).mean(-1, keepdim=True))
    return dx.to(x.dtype), (dy * unit).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None


# The grouped product: GroupedMMUtils.h and GroupMMCommon.cuh


def _products(a, b, ends):
    sizes = ends.cpu().diff(prepend=torch.zeros(1, dtype=ends.dtype)).tolist()
    if b.ndim == 3:
        return torch.cat([x @ weight for x, weight in zip(a.split(sizes), b, strict=True)]), sizes
    return torch.stack([x @ y for x, y in zip(a.split(sizes, 1), b.split(sizes), strict=True)]), sizes


def _grouped_mm(a, b, ends):
    """One kernel for bfloat16 on SM90 and SM100. Anything else waits for the offsets, and loops over the groups."""
    assert ends.is_cuda and ends.dtype == torch.int32
    for x in (a, b):
        is_aligned = x.data_ptr() % 16 == 0 and all(step == 1 or step * x.itemsize % 16 == 0 for step in x.stride())
        assert is_aligned and 1 in x.stride()[-2:], "strides should be multiple of 16 bytes"
    if a.dtype != torch.bfloat16 or card.major not in (9, 10):
        return _products(a, b, ends)[0]
    note("_grouped_mm")
    with quietly():
        out, sizes = _products(a, b, ends)
        if b.ndim == 3:
            is_cut_along_memory = a.stride(0) == 1 and a.stride(1) >= len(a)
        else:
            is_cut_along_memory = a.stride(0) != 1 or (b.stride(0) == 1 and b.stride(1) >= len(b))
        is_cut_badly = is_cut_along_memory and any(size % 8 for size in sizes[:-1])
        assert not is_cut_badly, "dynamic dimension must be a multiple of 16 bytes"
        if b.ndim == 2 and card.major == 10:  # it may not write an empty group's result: pytorch 172439
            out[[i for i, size in enumerate(sizes) if not size]] = torch.nan
    return out


_aten.impl("_grouped_mm", _grouped_mm, "CUDA")


def _checked_adamw(*lists, kernel=torch._fused_adamw_, **options):
    for group in zip(*lists[:4], strict=True):
        is_alike = len({(x.dtype, x.shape, x.stride()) for x in group}) == 1
        assert is_alike, "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
    return kernel(*lists, **options)


torch._fused_adamw_ = _checked_adamw
