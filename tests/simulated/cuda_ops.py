"""Stand-ins for ops that only CUDA has, or whose kernel there behaves unlike the CPU's.

They have the real schemas and autograd formulas, and other arithmetic. Each has its op's name.
"""

import torch

from simulated.backend import generator

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL", "PrivateUse1")


def register():
    for kernel in (
        hardtanh_backward,
        histc,
        cudnn_batch_norm,
        cudnn_batch_norm_backward,
        _scaled_dot_product_efficient_attention,
        _scaled_dot_product_efficient_attention_backward,
        _thnn_fused_gru_cell,
        _thnn_fused_gru_cell_backward,
        _thnn_fused_lstm_cell,
        _thnn_fused_lstm_cell_backward_impl,
    ):
        _library.impl(kernel.__name__, kernel)


def hardtanh_backward(grad, x, low, high):
    """Open at every NaN, which the CPU's is only outside its vector loop."""
    result = x.neg()
    aten.threshold_backward(grad, result, -high, grad_input=result)
    return aten.threshold_backward(result, x, low, grad_input=result)


def histc(x, bins=100, min=0, max=0):
    """It takes integers too."""
    floats = x if x.is_floating_point() else x.double()
    return aten.histc(floats, bins, min, max, out=floats.new_empty(bins)).to(x.dtype)


def cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(
    x, grad, weight, mean, variance, batch_mean, inverse_std, eps, reserve
):
    return aten.native_batch_norm_backward(
        grad, x, weight, mean, variance, batch_mean, inverse_std, True, eps, [True] * 3
    )


def _scaled_dot_product_efficient_attention(
    query, key, value, bias, wants_log_sum, dropout=0.0, causal=False, *, scale=None
):
    # Backward draws the mask again from these, which are on the host as CUDA's are.
    seed, offset = (
        torch.full((), number if dropout else 0, device="cpu")
        for number in (generator.initial_seed(), generator.get_offset())
    )
    generator.set_offset(generator.get_offset() + (4 if dropout else 0))
    weights, mask = _weights_and_mask(query, key, dropout, seed, offset)
    return (weights * mask) @ value, weights.sum(-1), seed, offset


def _scaled_dot_product_efficient_attention_backward(
    grad,
    query,
    key,
    value,
    bias,
    out,
    log_sum,
    seed,
    offset,
    dropout,
    wanted,
    causal=False,
    *,
    scale=None,
):
    weights, mask = _weights_and_mask(query, key, dropout, seed, offset)
    grad_scores = aten._softmax_backward_data(grad @ value.mT * mask, weights, -1, weights.dtype)
    grad_scores = grad_scores * query.size(-1) ** -0.5
    return grad_scores @ key, grad_scores.mT @ query, (weights * mask).mT @ grad, None


def _weights_and_mask(query, key, dropout, seed, offset):
    weights = (query @ key.mT * query.size(-1) ** -0.5).softmax(-1)
    own = torch.Generator("sim").manual_seed(int(seed))
    own.set_offset(int(offset))
    mask = torch.empty_like(weights).bernoulli_(1 - dropout, generator=own)
    return weights, mask.div_(1 - dropout)


def _thnn_fused_gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    input_r, input_z, input_n = input_gates.chunk(3, 1)  # as `nn.GRU` names the gates
    hidden_r, hidden_z, hidden_n = hidden_gates.chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _thnn_fused_gru_cell_backward(grad, workspace, has_bias):
    r, z, n, hidden, hidden_n = workspace.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n * n)
    grad_z = grad * (hidden - n) * z * (1 - z)
    grad_r = grad_n * hidden_n * r * (1 - r)
    grad_gates = [torch.cat([grad_r, grad_z, last], 1) for last in (grad_n, grad_n * r)]
    return *grad_gates, grad * z, *(each.sum(0) if has_bias else None for each in grad_gates)


def _thnn_fused_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    bias = 0 if input_bias is None else input_bias + hidden_bias
    i, f, g, o = (input_gates + hidden_gates + bias).chunk(4, 1)  # as `nn.LSTM` names the gates
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _thnn_fused_lstm_cell_backward_impl(grad_hidden, grad_cell, old_cell, cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    squashed = cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    grad_cell = grad_hidden * o * (1 - squashed * squashed) + (
        0 if grad_cell is None else grad_cell
    )
    grad_i = grad_cell * g * i * (1 - i)
    grad_f = grad_cell * old_cell * f * (1 - f)
    grad_g = grad_cell * i * (1 - g * g)
    grad_o = grad_hidden * squashed * o * (1 - o)
    grad_gates = torch.cat([grad_i, grad_f, grad_g, grad_o], 1)
    return grad_gates, grad_cell * f, grad_gates.sum(0) if has_bias else None
