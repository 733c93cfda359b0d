import jax

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The programs here run once on tiny inputs, so compiling them is most of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)
