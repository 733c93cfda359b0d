"""JAX's primitives by name, grouped by the mathematics that their rules share."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Smooth in each element, and holomorphic where they take complex numbers.
CURVED = _names(
    """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt cos
    cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 fma fmuladd igamma igammac integer_pow
    lgamma log log1p log2 log2p1 logistic one_minus_square polygamma polynomial pow
    regularized_incomplete_beta rsqrt sin sinh sinpi sqrt square tan tanh tanpi"""
)
# Piecewise linear in each element, for real numbers.
KINKED = _names("abs clamp max min rem")
# Piecewise constant, for real numbers.
FLAT = _names("bitcast_convert_type ceil floor round sign")
# Linear over the reals in each element.
CASTS = _names("conj convert_element_type copy imag real reduce_precision")

POINTWISE = (
    CURVED
    | KINKED
    | CASTS
    | _names(
        """add add_any and ceil complex eq eq_to floor ge gt is_finite le le_to lt lt_to mul ne neg not or
        round select_n sign stop_gradient sub xor"""
    )
)

# Move or label whole arrays, or add them across devices.
PLACEMENTS = _names(
    """device_put layout_constraint name pbroadcast ppermute psum psum_invariant pvary relayout reshard
    sharding_constraint stage with_memory_space_constraint xla_metadata_value"""
)

REDUCTIONS = _names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
MATRIX = _names("cholesky eig eigh lu qr svd triangular_solve tridiagonal_solve")
SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
POSITIONED = SCATTERS | _names("dynamic_slice dynamic_update_slice gather")
WINDOWS = _names(
    "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add select_and_scatter_add"
)

# Cheap enough to compute twice, and equal if their operands and parameters are.
CHEAP = POINTWISE | REDUCTIONS | _names("broadcast_in_dim reshape squeeze `flaxlap_value`")

# Depend on where and how the program runs, even if their operands are constant.
OF_THE_RUN = _names("dim_as_value platform_index pmax pmin psum psum_invariant rng_uniform")

# Have no curvature in all of their operands together, and no rule of their own.
PIECEWISE_LINEAR = PLACEMENTS | _names(
    """all_gather all_gather_invariant all_to_all approx_top_k bcoo_extract bcoo_fromdense
        bcoo_sort_indices bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_extract bcsr_fromdense
        bcsr_todense cummax cummin cumsum fft optimization_barrier reduce_scatter select_and_gather_add
        select_and_scatter_add sort top_k"""
)

# Have no curvature in either of two operands alone.
BILINEAR = _names(
    """bcoo_dot_general bcoo_dot_general_sampled bcsr_dot_general coo_matmat
    coo_matvec csr_matmat csr_matvec ragged_dot_general"""
)

# Have a derivative in JAX, and gain nothing from a rule of their own.
GENERIC = (MATRIX - {"triangular_solve"}) | _names(
    """bcoo_spdot_general call_hi_primitive coo_fromdense coo_todense csr_fromdense csr_todense
        cumlogsumexp cumprod custom_vmap_call linear_call pallas_call random_gamma reduce reduce_prod
        reduce_window remat_opt scatter-mul spsolve todense"""
)
