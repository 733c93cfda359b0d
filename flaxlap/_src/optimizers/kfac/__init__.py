"""K-FAC: the natural gradient under a Kronecker-factored estimate of F = mean_i Re(J_i^H J_i).

layout          chooses each parameter's block
fisher          measures the blocks on a batch
settings        checks the user's numbers and schedules
state           the stored state, and its decomposition
preconditioner  the running estimate of F, and the product (F + damping)^-1 v
optax           that product as an optax transformation
optimizer       a whole optimizer, with the interface of `nnx.Optimizer`
migration       opens a state that was stored with other blocks
chunk_loops     lets the patched kfac-jax find layers inside a loop over chunks
loop_markers    opens such a loop between two markers, and runs what lies between them
loop_tags       joins the tags that a layer gets inside and after such a loop
"""
