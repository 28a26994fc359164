"""What schemas and tags don't say of an op, as sets of names.

A name has no overload, and no underscore of an in-place op: `add_.Tensor` is "add". A dispatch mode
sees the kernels, such as "native_layer_norm". An exported graph has the composite ops that call
them, such as "layer_norm". Where that makes two sets of one fact, they stand side by side.
"""

from __future__ import annotations

import re
from typing import TypeVar

import torch

Rule = TypeVar("Rule")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def table(*rows: tuple[str | frozenset[str], Rule]) -> dict[str, Rule]:
    """A rule for each name, from rows that have several."""
    return {
        name: rule for ops, rule in rows for name in (names(ops) if isinstance(ops, str) else ops)
    }


OWN_OPS = "memfit::tiled", "memfit::sorted_rows", "memfit::fetch", "memfit::fetch_rows"
"""Those of tiles and of offloaded weights. They are trusted as ATen's are."""

# Storage and layout

UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes")
IDENTITY_VIEWS = names("detach alias _conj _neg_view")
"""Each element stays in its place."""
_RESHAPES = names("view _unsafe_view squeeze unsqueeze")
RESHAPES = _RESHAPES | {"_reshape_alias"}
EXPORTED_RESHAPES = _RESHAPES | names("reshape flatten unflatten")
"""Without `_reshape_alias`, whose strides are right for sure only where `reshape` has called it."""
RESHAPES_AS = names("view_as reshape_as")
RESIZES = names("resize resize_as _resize_output")
STRIDED = names("as_strided as_strided_scatter as_strided_copy resize set")
"""Their results depend on how an operand lies in its storage."""
NEVER_ALIASING_PREFIXES = (
    *names("conv linear matmul softmax log_softmax scaled_dot_product pad relu6 selu prelu"),
    *names("batch_norm layer_norm group_norm rms_norm instance_norm"),
    *names("max_pool avg_pool adaptive_ upsample_"),
)
"""Any other composite op may return an operand without its schema saying so."""

# What an op does with its first argument

NEW = names("new_empty new_empty_strided new_zeros new_ones new_full")
"""They read its dtype and device alone."""
CONSTANT_LIKES = names("zeros_like ones_like full_like")
SHAPE_ONLY = NEW | CONSTANT_LIKES | names("empty_like rand_like randn_like randint_like")
FILLS = names("fill zero copy")
"""They replace its values without reading them."""
EMBEDDING_BAGS = names("_embedding_bag _embedding_bag_forward_only")
INDEXING = names("index index_select gather")
LOOKUPS = INDEXING | EMBEDDING_BAGS | names("embedding take")
"""They read some of its elements, by index."""
INDEX_WRITES = names("index_put _index_put_impl _unsafe_index_put index_copy")

# Kernels for an accelerator that get the copy-on-write mark wrong

MULTI_TENSOR_PREFIXES = "_foreach_", "_amp_foreach_", "_fused_"
NOTICE_THE_MARK = names("record_stream topk scatter_add")

# Repeatability

STATEFUL = names("_cudnn_rnn miopen_rnn _cudnn_init_dropout_state _lstm_mps record_stream")
"""They keep state of their own, or take pointers that only hold for one run."""
RACING = INDEX_WRITES | names("put max_unpool2d max_unpool3d")
"""They race on repeated indices or add in no fixed order, wherever they run in parallel."""
RACING_OFF_HOST = RACING | names(
    "index_add index_reduce scatter scatter_add scatter_reduce bincount histc "
    "median nanmedian kthvalue mode _embedding_bag nll_loss2d_forward _cudnn_ctc_loss"
)
SCANS = names("cumsum cumprod _logcumsumexp")
"""On an accelerator they combine their blocks in no fixed order, which shows in floating point."""
STEADY_BACKWARD = names(
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward "
    "native_group_norm_backward slice_backward select_backward mse_loss_backward glu_backward"
)
"""On an accelerator, any other backward op that is not elementwise is taken to add atomically."""
TRANSFERS = names("_to_copy copy _copy_from")
CHECKED_ON_HOST = names(
    "_linalg_eigh _linalg_svd linalg_eig linalg_pinv linalg_matrix_exp cholesky_solve "
    "cholesky_inverse histc segment_reduce"
)
"""Their kernels for an accelerator read back a status or a range."""
MASK_DTYPES = torch.bool, torch.uint8
TRACING_CHECKS = names("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
"""They say nothing new once the sizes are known."""

# Element by element

ACTIVATIONS = names("relu6 hardswish hardsigmoid hardtanh leaky_relu selu gelu")
"""Pointwise, although some versions of torch don't tag them so."""
POINTWISE_COPIES = names("_to_copy copy clone masked_fill where")
"""Each element of the result is an operand's element at that place, or a constant."""
ALIGNED = (
    FILLS
    | POINTWISE_COPIES
    | names(
        "native_dropout bernoulli normal uniform rrelu_with_noise tril triu floor_divide complex "
        "polar log_sigmoid_forward _prelu_kernel native_dropout_backward hardswish_backward "
        "hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward softplus_backward "
        "mish_backward log_sigmoid_backward _prelu_kernel_backward"
    )
)
"""An element reads only those at its own place. That is less than pointwise: it may also depend on
chance or on where it lies, as in `tril`, so these can't all run part by part."""
COPIES = names("clone detach alias _to_copy")
"""The result has the values of the one operand."""
MOVES = names("t transpose permute cat stack slice_backward select_backward")
"""The result has each element of the operands once, and zeros for the rest."""
ROUNDS_ONCE = names("add sub mul neg")
ADDITIONS = names("add sub rsub")

# Ops that combine elements

MATRIX_PRODUCTS = names("mm bmm addmm baddbmm")
PRODUCTS = MATRIX_PRODUCTS | names("mv addmv dot vdot")
"""They sum over one dimension, which leaves out `addbmm`."""
EXPORTED_MATRIX_PRODUCTS = MATRIX_PRODUCTS | {"matmul"}
DISTANCES = names("_cdist_forward _euclidean_dist")
BATCH_NORMS = names(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_batch_norm_with_update _batch_norm_no_update cudnn_batch_norm miopen_batch_norm"
)
LAYER_NORMS = names("native_layer_norm _fused_rms_norm")
MAX_POOLS = names("max_pool2d_with_indices max_pool3d_with_indices")
ADAPTIVE_MAX_POOLS = names("adaptive_max_pool2d adaptive_max_pool3d")
WHOLE_REDUCTIONS = names("bincount histc _unique _unique2 unique_consecutive take addbmm")
"""Any element of the result may read any element of an operand."""
ORDERINGS = names("sort cumsum bincount histc")
"""On whole numbers, they give ranks or offsets."""
WITH_STATISTICS = (
    BATCH_NORMS
    | LAYER_NORMS
    | EMBEDDING_BAGS
    | names(
        "native_group_norm _pack_padded_sequence log_sigmoid_forward nll_loss_forward "
        "nll_loss2d_forward multilabel_margin_loss_forward"
    )
)
"""The results after the first are statistics and the like."""
SPATIAL = re.compile(r"pool[123]d|upsample_|(reflection|replication)_pad|scaled_dot_product")
"""Found within the names of ops that keep the first two dimensions apart, and of their backward."""
MATRIX_FUNCTIONS = re.compile("linalg|dist|cholesky|triangular")
"""Found within the names of ops that mix the last two dimensions."""
LOSSES = re.compile(r"\w+_loss(2d)?(_forward)?|binary_cross_entropy(_with_logits)?")
SUMS = re.compile(f"(nan)?sum|mean|trace|index_add|scatter_add|_?index_put.*|{LOSSES.pattern}")

# Linearity

LINEAR = ADDITIONS | names(
    "sum nansum mean trace neg clone copy _to_copy cat stack flip roll repeat tril triu index "
    "index_select gather masked_select masked_fill where nan_to_num"
)
"""In all their operands together, apart from masks and indices."""
SCALINGS = PRODUCTS | names("mul div")
"""Linear in one factor at a time."""


def is_convolution(name: str) -> bool:
    return name.startswith("conv")


def is_attention(name: str) -> bool:
    """Each of its kernels has a name of its own."""
    return "scaled_dot_product" in name
