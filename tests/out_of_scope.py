"""JAX's primitives that have no rule, each with the reason. A test checks that none is forgotten."""

_REASONS = {
    "Its results are integers, booleans or keys, or do not depend on a float operand.": """after_all and
        argmax argmin axis_index clz create_token dim_as_value dimension_size empty empty2 eq eq_to
        from_edtype ge gt iota iota_2x32_shape is_finite le le_to lt lt_to lu_pivots_to_permutation mulhi ne
        not or philox2x32 philox4x32 platform_index population_count pxor random_bits random_clone
        random_fold_in random_poisson random_seed random_split random_unwrap random_wrap raw_bits reduce_and
        reduce_or reduce_xor rng_bit_generator shift_left shift_right_arithmetic shift_right_logical
        threefry2x32 threefry4x32 to_edtype xor zeros_like""",
    "The interpreter evaluates it on values: it stops derivatives, or has effects only.": """check dce_sink
        debug_callback debug_print inspect_sharding shape_assertion stop_gradient unreachable""",
    "References made inside the function become values first; reading a jet from another is an error.": """
        accum_grad_in_ref addupdate box_get box_set create_linear empty_ref free_ref freeze get log_extend
        log_read new_box new_log new_ref pin run_state swap unpin""",
    "JAX has no second derivative of it; the error shows how to give it a rule.": """cholesky_update coo_spmm
        coo_spmv csr_spmm csr_spmv cudnn_fusion custom_partitioning dot_product_attention_bwd
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
        dot_product_attention_fwd_wrapper call_exported ffi_call geqp3 geqrf hessenberg householder_product
        compute_on_done dot_general_ext dynamic_update_slice_async_done dynamic_update_slice_async_start
        igamma_grad_a io_callback nextafter ormqr pmax pmax_scatter pmin pmin_scatter pure_callback
        random_gamma_grad rng_uniform scaled_dot scaled_matmul scaled_matmul_wrapper schur
        select_and_scatter symmetric_product tridiagonal unreduced_pmax unreduced_pmin zeta""",
    "It exists only inside a Pallas kernel, or while JAX transforms or lowers a program.": """broadcast_to
        call_hi_primitive_linearized core_map custom_jvp_call_jaxpr custom_lin delay get_global jaxpr_call
        masked_load masked_swap mpmd_map multiple_of num_programs program_id reciprocal run_scoped
        semaphore_read semaphore_signal semaphore_wait tie""",
    "Only JAX before 0.10 lists it: for Pallas, for `custom_transpose`, or for the old `pmap`.": """
        add_dependency atomic_cas atomic_rmw bitcast custom_transpose_call dma_start dma_wait full_to_shard
        get_barrier_semaphore max_contiguous pack_elementwise pgather prng_join prng_random_bits prng_seed
        prng_split remove_memory_space repeat roll shard_to_full stochastic_round tpu_custom_call
        unpack_elementwise xla_pmap""",
    "An experimental collective: the generic rule takes it if JAX can differentiate and batch it.": """
        all_gather_done all_gather_reduced all_gather_reduced_start all_gather_start all_to_all_done
        all_to_all_start global_array_to_host_local_array host_local_array_to_global_array
        pbroadcast_done pbroadcast_dynamic pbroadcast_start ppermute_done ppermute_start
        precv preduced psend psum_done psum_invariant_start psum_start ragged_all_to_all reduce_scatter_done
        reduce_scatter_start reduced_vary_cast reduced_vary_cast_p unreduced_psum unreduced_psum_start
        unreduced_reduce_scatter unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p""",
}

OUT_OF_SCOPE = {name: reason for reason, names in _REASONS.items() for name in names.split()}
