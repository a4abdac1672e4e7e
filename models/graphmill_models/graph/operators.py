"""The operators that a graph or a single op may name.

Nothing here touches files or global state, hands out uninitialised memory, or is one of torch's
`_unsafe_` variants. Conversion rewrites those that have a safe equivalent.
"""

import re
from collections.abc import Collection


def _words(text: str, prefix: str = "aten.") -> frozenset[str]:
    return frozenset(prefix + word for word in text.split())


def _with_in_place(text: str) -> frozenset[str]:
    return frozenset(name + suffix for name in _words(text) for suffix in ("", "_"))


ELEMENTWISE = _with_in_place("""
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2
    arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip conj_physical copysign
    cos cosh deg2rad digamma div divide elu eq erf erfc erfinv exp exp2 expm1 fix float_power floor
    floor_divide fmod frac gcd ge gelu greater greater_equal gt hardsigmoid hardswish hardtanh
    heaviside hypot i0 igamma igammac lcm ldexp le leaky_relu lerp less less_equal lgamma log log10
    log1p log2 logical_and logical_not logical_or logical_xor logit lt masked_fill mish mul multiply
    mvlgamma nan_to_num ne neg negative nextafter not_equal polygamma pow rad2deg reciprocal relu
    relu6 remainder round rsqrt selu sgn sigmoid sign silu sin sinc sinh sqrt square sub subtract
    tan tanh threshold true_divide trunc xlogy
""") | _words("""
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__
    angle complex fmax fmin frexp hardshrink isclose isfinite isinf isnan isneginf isposinf isreal
    log_sigmoid logaddexp logaddexp2 maximum minimum polar positive rsub signbit softplus
    softshrink where
""")

_SPECIAL = _words(
    """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
    digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln
    hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l
    legendre_polynomial_p log1p log_ndtr log_softmax logit logsumexp modified_bessel_i0
    modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma psi
    round sinc softmax spherical_bessel_j0 xlog1py xlogy zeta
    """,
    "aten.special_",
)

_REDUCTIONS = _with_in_place("cumprod cumsum renorm") | _words("""
    _is_all_true _is_any_true _log_softmax _safe_softmax _softmax _unique2 all allclose amax amin
    aminmax any argmax argmin argsort argwhere bincount bucketize corrcoef count_nonzero cov cummax
    cummin cumulative_trapezoid diff dist equal frobenius_norm gradient histc histogram isin
    kthvalue log_softmax logcumsumexp logsumexp max mean median min mode msort nanmean nanmedian
    nanquantile nansum nonzero nonzero_numpy nonzero_static norm norm_except_dim nuclear_norm prod
    quantile searchsorted softmax sort std std_mean sum sum_to_size topk trace trapezoid trapz
    unique_consecutive unique_dim var var_mean
""")

_SHAPES = _with_in_place("squeeze swapaxes swapdims t transpose tril triu unsqueeze") | _words("""
    _conj _to_copy adjoint alias alias_copy as_strided as_strided_copy as_strided_scatter atleast_1d
    atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to cartesian_prod cat
    channel_shuffle chunk clone col2im column_stack combinations concat concatenate conj
    constant_pad_nd contiguous detach detach_copy diag diag_embed diagflat diagonal diagonal_copy
    diagonal_scatter dsplit dstack expand expand_as expand_copy flatten flip fliplr flipud hsplit
    hstack im2col imag lift_fresh_copy mH mT matrix_H meshgrid moveaxis movedim narrow narrow_copy
    numpy_T pad pad_sequence permute permute_copy pixel_shuffle pixel_unshuffle ravel real
    reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d reshape reshape_as resolve_conj resolve_neg roll rot90
    row_stack select select_copy select_scatter slice slice_copy slice_scatter split split_copy
    split_with_sizes split_with_sizes_copy squeeze_copy stack t_copy tensor_split tile to
    transpose_copy type_as unbind unbind_copy unflatten unfold unfold_copy unsqueeze_copy view
    view_as view_as_complex view_as_real view_copy vsplit vstack
""")

_INDEXING = _with_in_place("""
    copy fill index_add index_copy index_fill index_put index_reduce masked_scatter put scatter
    scatter_add scatter_reduce zero
""") | _words("fill_diagonal_ gather index index_select masked_select one_hot take take_along_dim")

_FACTORIES = _words("""
    arange bartlett_window blackman_window eye full full_like hamming_window hann_window
    kaiser_window linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor
    tril_indices triu_indices vander zeros zeros_like
""")

_ALGEBRA = (
    _with_in_place("addbmm addmm addmv addr baddbmm")
    | _words("""
        _cdist_forward _fft_c2c _fft_c2r _fft_r2c _int_mm _linalg_check_errors _linalg_det
        _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_forward bmm cdist
        chain_matmul cholesky_inverse cholesky_solve cross det dot einsum ger inner inverse
        istft kron logdet matmul matrix_exp matrix_power mm mv outer pdist pinverse slogdet stft
        svd tensordot triangular_solve vdot
    """)
    | _words(
        """
        cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh householder_product
        inv inv_ex lstsq lu lu_factor lu_factor_ex matmul matrix_exp matrix_norm matrix_power
        matrix_rank multi_dot norm pinv qr slogdet solve solve_ex solve_triangular svd svdvals
        tensorinv tensorsolve vander vecdot vector_norm
        """,
        "aten.linalg_",
    )
    | _words(
        """
        fft fft2 fftfreq fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2
        ihfftn irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn
        """,
        "aten.fft_",
    )
)

RESHAPING_IN_PLACE = _words("squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_")

CONVOLUTIONS = _words("""
    _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
""")

_LAYERS = _words("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update _embedding_bag
    _embedding_bag_forward_only _fused_rms_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _native_multi_head_attention _prelu_kernel _transformer_encoder_layer_fwd _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _weight_norm _weight_norm_interface adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear
    cosine_similarity embedding embedding_bag embedding_renorm embedding_renorm_
    fake_quantize_per_channel_affine fake_quantize_per_tensor_affine glu grid_sampler
    grid_sampler_2d grid_sampler_3d group_norm gru_cell instance_norm layer_norm linear lstm_cell
    max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_pool3d_with_indices max_unpool2d max_unpool3d native_batch_norm native_group_norm
    native_layer_norm pairwise_distance prelu rms_norm rnn_relu_cell rnn_tanh_cell
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
""")

_LOSSES = _words("""
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
    ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d nll_loss2d_forward nll_loss_forward
    nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
""")

_SIZES_AND_CHECKS = _words("""
    _assert_async _assert_scalar _local_scalar_dense is_nonzero item sym_constrain_range
    sym_constrain_range_for_size sym_numel sym_size sym_storage_offset sym_stride
""")

RANDOM = _with_in_place("""
    bernoulli cauchy exponential geometric log_normal normal random uniform
""") | _words("""
    _sample_dirichlet _standard_gamma binomial multinomial normal_functional poisson rand rand_like
    randint randint_like randn randn_like randperm
""")
"""Always random."""

DROPOUTS = (
    dict.fromkeys(
        _with_in_place("alpha_dropout dropout feature_alpha_dropout feature_dropout")
        | _words("native_dropout"),
        "p",
    )
    | dict.fromkeys(_words("gru lstm rnn_relu rnn_tanh"), "dropout")
    | dict.fromkeys(
        _words("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu"),
        "dropout_p",
    )
)
"""Random unless `train` is false or the probability, the argument named here, is 0."""

RANDOM_IN_TRAINING = _with_in_place("rrelu rrelu_with_noise") | _words(
    "rrelu_with_noise_functional"
)
"""Random when `training` is true."""

ATEN = frozenset().union(
    *(ELEMENTWISE, _SPECIAL, _REDUCTIONS, _SHAPES, _INDEXING, _FACTORIES, _ALGEBRA, CONVOLUTIONS),
    *(_LAYERS, _LOSSES, _SIZES_AND_CHECKS, RANDOM, DROPOUTS, RANDOM_IN_TRAINING),
)

ATTENTION = "graphmill.attention"
"""Graphmill's own, which `steps` describes."""

GETITEM = "operator.getitem"

ARITHMETIC = (
    dict.fromkeys(
        _words("add and_ eq floordiv ge gt le lshift lt mod mul ne or_ pow rshift", "operator.")
        | _words("operator.sub operator.truediv torch.sym_max torch.sym_min", ""),
        2,
    )
    | dict.fromkeys(
        _words("abs neg pos", "operator.")
        | _words("round", "builtins.")
        | _words("ceil floor trunc", "math.")
        | _words("sym_float sym_int sym_not sym_sqrt", "torch."),
        1,
    )
    | {"torch.sym_ite": 3}
)
"""Python's arithmetic on sizes, with the number of arguments that each takes."""

CONTROL_FLOW = {
    "higher_order.cond": "vbbl",
    "higher_order.map_impl": "bll",
    "higher_order.scan": "blll",
    "higher_order.while_loop": "bbll",
    "higher_order.wrap_with_autocast": "vvbl",
}
"""A letter for each argument: `v` a value, `b` a block, `l` a list of operands."""

_NAME = re.compile(r"([A-Za-z_]\w{0,127}\.[A-Za-z_]\w{0,127})(\.[A-Za-z_]\w{0,127})?", re.ASCII)
_TORCH_NAMESPACES = _words(
    """
    _c10d_functional _dtensor _inductor_test _operator _quantized _test aten builtins c10d
    debugprims export higher_order inductor math mkl mkldnn onednn operator prim prims profiler
    quantized rngprims sparse static_runtime symm_mem torch
    """,
    "",
)


def family(name: str) -> str:
    """An operator without its overload: `aten.add` for `aten.add.Tensor`."""
    return ".".join(name.split(".", 2)[:2])


def is_custom(name: str) -> bool:
    """Whether this is a well-formed name from outside torch, such as `mylib.foo.default`."""
    is_ours = name.partition(".")[0] in _TORCH_NAMESPACES or family(name) == ATTENTION
    return bool(_NAME.fullmatch(name)) and not is_ours


def is_allowed(name: str, custom_operators: Collection[str] = ()) -> bool:
    """Whether an operator on tensors, as `aten.add.Tensor` or `aten.add`, may run."""
    if not (match := _NAME.fullmatch(name)):
        return False
    if match[1] in ATEN or match[1] == ATTENTION:
        return True
    return match[1] in custom_operators and is_custom(name)


def may_be_random(name: str) -> bool:
    """Whether some arguments make this operator draw random numbers."""
    base = family(name)
    return base in RANDOM or base in DROPOUTS or base in RANDOM_IN_TRAINING


def writes_in_place(name: str) -> bool:
    """Whether an aten operator changes the values of its `self` and returns it."""
    base = family(name)
    in_place = base.startswith("aten.__i") if base.endswith("__") else base.endswith("_")
    return in_place and base not in RESHAPING_IN_PLACE
