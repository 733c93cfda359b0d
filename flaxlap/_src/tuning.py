"""The constants that trade one cost against another. None of them changes a result.

`python -m benchmarks.tuning` times a workload with a constant at a quarter and at four times its value.
These are the relative times on 2 cores of a Zen 4, where noise is about 0.1; "=" is the same program.

    MAX_TERMS              1.15  =       MAX_UNROLLED_BATCHED    1.07  1.04
    MAX_SELECTS            1.00  1.18    MAX_GROUP_MATRIX        =     =
    MAX_SLICES             1.14  1.06    MIN_FEATURES            1.08  =
    MAX_ADDS               1.07  =       MAX_TAPS                5.72  =
    LARGE_SUM              1.07  1.19    NARROWING               =     1.42
    MAX_UNROLLED           =     =       PRODUCTS_AFTER_RESTART  0.84  1.19
    PADDING_ALLOWED        =     =       CHUNK_STEP              1.17  1.11
    COST_OF_A_PASS         =     =

The others are bounds on tracing or on memory, or come from one profile, unless a comment says more.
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
LONG_ROW = 32  # features from which a sum of products of rows beats a batch of matrix products
COST_OF_A_PASS = 64  # multiply-adds for each element that is written to memory and read back
MAX_COLUMNS_PER_SLOT = 16  # up to which a matrix for each row costs less than copying a batch's Jacobians
MAX_PAIRED_SLOTS = 6  # of two factors whose values, Jacobians and Laplacians are multiplied as one stack each
MAX_TAPS = 32  # of a window that is taken as shifted copies, each of which costs compile time
MAX_UNROLLED_ROWS = 128  # products of rows that `derivatives` writes out one by one, in place of gathers
MAX_SHARED_STEPS = 16  # elementwise steps that several chains each repeat, to spare a pass over the Jacobian
ALIAS_SAVING = 8  # the factor in width from which a gather with traced positions stays sparse
MIN_OPENED_LIST = 16  # traced positions from which a loop around them is unrolled
MAX_OPENED_STEPS = 16  # of such a loop, each of which is then traced and compiled
MAX_HOST_TABLE = 1 << 19  # entries of an index that tracing builds only to save a little at run time
MAX_FULL_METRIC = 512  # inputs up to which a sparse W is stored in full
MAX_GROWTH_STEPS = 3  # after which a loop's carry is made dense; each step traces the body again
MAX_STACKED_ROWS = 16  # directions that each get a formula of their own, where XLA runs a network
MAX_NETWORK_VECTORS = 2  # in each array of a network that runs as one kernel, whose program has code for each
MAX_NETWORK_ROWS = 256  # its directions
MAX_NETWORK_ROWS_OF_FULL_METRIC = 16  # the same where W is applied as elementwise code
MIN_NETWORK_POINTS = 16  # of a network that treats many points alike; fewer would leave its tiles short
MAX_SLOTS_OF_MANY_POINTS = 16  # for each point; with more, the layers' values take little of the time
MAX_WEIGHTS_OF_MANY_POINTS = 1 << 17  # of such a network, since each thread keeps them all in its cache

# A restart needs a vector this many times smaller than the number of directions, and products after it.
NARROWING = 1.6
NARROWING_OF_FULL_METRIC = 1.2  # a full W has the cost of carrying a metric already
PRODUCTS_AFTER_RESTART = 2

# A CPU's chunk, by the bytes of its largest step. That should stay in cache, yet be large enough for XLA to
# share among threads. Weights are read again for each chunk, so it should be several times their size.
CHUNK_STEP = 2 << 20
CHUNK_STEP_PER_WEIGHT = 4
MAX_CHUNK_STEP = 6 << 20
# The same for a mean, by all the bytes that the backward pass reads. Each chunk also adds to every weight's
# gradient. On 2 cores, five small PINNs were level from 3 to 24 MiB, and up to 12% slower at 1.5 MiB.
TRAINING_CHUNK = 7 << 19
TRAINING_CHUNK_PER_WEIGHT = 9  # of all weights together
MAX_TRAINING_CHUNK = 64 << 20

# Margins for chunks, which are chosen and not measured.
IDLE_SHARE = 0.04  # of a batch; padding up to this is taken to cost less than smaller chunks would
GPU_MEMORY_SHARE = 1 / 4  # that a default chunk may take
UNKNOWN_MEMORY = 8 << 30  # bytes, of a device that does not say
MEMORY_HEADROOM = 0.9  # of `memory_limit`; the rest is for the caller's own use of the results
SCHEDULE_MARGIN = 2  # on an estimate of memory, since the compiler may order the steps worse than we do

# These bound what `one_pass` traces. A call that is past one of them is left to autodiff.
MAX_TENSOR_ENTRIES = 1 << 23  # of one sample's derivatives of one order, which are listed but never computed
MAX_COORDINATES = 4096  # numbers by which a field is differentiated at once; more are taken for its weights
MAX_COORDINATE_ARRAYS = 16  # the same for the arrays that hold them
MAX_OPERATORS_READ = 20_000  # times that one array applies an operator to a component
# A linear step is followed if it multiplies the number of terms by at most this, or leaves only a few.
MAX_TERM_GROWTH = 4
FREE_TERMS = 256
MAX_SLICED_RUNS = 8  # of positions that `one_pass` takes by slices, in place of a gather
# A pass may take this many times the operations of nested autodiff and still be as fast, since it is fused.
PASS_ADVANTAGE = 1.4
