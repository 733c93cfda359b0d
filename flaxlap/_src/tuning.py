"""The constants that trade one cost against another. None of them changes a result.

`python -m benchmarks.tuning` times a workload with each constant at a quarter and at four times its value.
"""

MAX_TERMS = 4  # of a Jacobian; with more, inner products cost more than the padding of a merge
MAX_SELECTS = 6  # slots that a chain of selects moves, fused into its consumer, in place of a gather
MAX_SLICES = 4  # runs of slots that are sliced out one by one, in place of a gather
MAX_ADDS = 24  # rows that are added one by one, since XLA copies the operand of a reduction first
LARGE_SUM = 1 << 15  # elements from which that copy matters
MAX_UNROLLED = 3  # summands of a product that fuses with its neighbours, where a matrix product would not
MAX_UNROLLED_BATCHED = 8  # the same with batch axes, which a matrix product would transpose
PADDING_ALLOWED = 4  # the factor by which a product may pad the slots, and still beat elementwise work
MAX_GROUP_MATRIX = 1 << 13  # elements; the grouped kernel needs its matrix in the first-level cache
MIN_FEATURES = 8  # shorter rows would leave most vector lanes of a kernel idle
COST_OF_A_PASS = 64  # multiply-adds for each element that is written to memory and read back
MAX_TAPS = 32  # of a window that is taken as shifted copies, each of which costs compile time
MAX_UNROLLED_ROWS = 128  # products of rows that `derivatives` writes out one by one, in place of gathers
MAX_GROWTH_STEPS = 3  # after which a loop's carry is made dense; each step traces the body again

# A restart needs a vector this many times smaller than the number of directions, and products after it.
NARROWING = 1.6
NARROWING_OF_FULL_METRIC = 1.2  # a full W has the cost of carrying a metric already
PRODUCTS_AFTER_RESTART = 2
