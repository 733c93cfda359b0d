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

# Jacobians and their slots.

# A Jacobian has at most this many terms. With more, inner products cost more than the padding of a merge.
MAX_TERMS = 4
# Up to this many slots are moved by a chain of selects, which fuses into its consumer, and not by a gather.
MAX_SELECTS = 6
# Up to this many runs of slots are sliced out one by one, and not gathered.
MAX_SLICES = 4
# Up to this many rows are added one by one, since XLA copies the operand of a reduction first.
MAX_ADDS = 24
# That copy matters in an array of at least this many elements.
LARGE_SUM = 1 << 15

# Products.

# A product with up to this many summands is written out. It then fuses with its neighbours, where a matrix
# product would not.
MAX_UNROLLED = 3
# This is the same bound for a product with batch axes, which a matrix product would transpose.
MAX_UNROLLED_BATCHED = 8
# A product may pad the slots by this factor, and still beat elementwise work.
PADDING_ALLOWED = 4
# The grouped kernel's matrix has at most this many elements, since it must stay in the first-level cache.
MAX_GROUP_MATRIX = 1 << 13
# A kernel needs rows of this many features. Shorter rows would leave most of its vector lanes idle.
MIN_FEATURES = 8
# From this many features on, a sum of products of rows beats a batch of matrix products.
LONG_ROW = 32
# Writing an element to memory and reading it back costs as much as this many multiply-adds.
COST_OF_A_PASS = 64
# Up to this many columns per slot, a matrix for each row costs less than copying a batch's Jacobians.
MAX_COLUMNS_PER_SLOT = 16
# If two factors each have at most this many slots, the value, Jacobian and Laplacian of each are joined into
# one stack, and the two stacks are multiplied.
MAX_PAIRED_SLOTS = 6

# The size of the traced program.

# A window with up to this many taps is taken as shifted copies, each of which costs compile time.
MAX_TAPS = 32
# `derivatives` writes out up to this many products of rows one by one. Beyond that, it uses gathers.
MAX_UNROLLED_ROWS = 128
# Several chains may each repeat this many elementwise steps, to spare a pass over the Jacobian.
MAX_SHARED_STEPS = 16
# A gather at traced positions stays sparse if that makes its Jacobian at least this many times narrower.
ALIAS_SAVING = 8
# A loop is unrolled if it gathers or scatters derivatives at this many traced positions, or more.
MIN_OPENED_LIST = 16
# Such a loop may have at most this many steps, since each of them is then traced and compiled.
MAX_OPENED_STEPS = 16
# An index that tracing builds only to save a little at run time has at most this many entries.
MAX_HOST_TABLE = 1 << 19
# A sparse W may be stored in full if there are at most this many inputs.
MAX_FULL_METRIC = 512
# A loop's carry is made dense once it has grown this many times, since each growth traces the body again.
MAX_GROWTH_STEPS = 3

# Networks of products and elementwise functions.

# Where XLA runs a network, up to this many directions each get a formula of their own.
MAX_STACKED_ROWS = 16
# In a network that runs as one kernel, an array holds at most this many vectors, since the kernel's program
# has code for each.
MAX_NETWORK_VECTORS = 2
# Such a network has at most this many directions.
MAX_NETWORK_ROWS = 256
# This is the same bound for a full W, which is applied as elementwise code.
MAX_NETWORK_ROWS_OF_FULL_METRIC = 16
# A network that treats many points alike needs this many points. Fewer would leave its tiles short.
MIN_NETWORK_POINTS = 16
# It has at most this many slots for each point. With more, the layers' values take little of the time.
MAX_SLOTS_OF_MANY_POINTS = 16
# It has at most this many weights, since each thread keeps them all in its cache.
MAX_WEIGHTS_OF_MANY_POINTS = 1 << 17

# Restarts.

# A restart needs a vector that is this many times smaller than the number of directions.
NARROWING = 1.6
# A full W needs less narrowing, since it has the cost of carrying a metric already.
NARROWING_OF_FULL_METRIC = 1.2
# A restart pays only if at least this many products follow it.
PRODUCTS_AFTER_RESTART = 2

# Chunks on a CPU.

# A chunk is sized so that its largest step has this many bytes. That step should stay in cache, yet be large
# enough for XLA to share among threads.
CHUNK_STEP = 2 << 20
# Weights are read again for each chunk, so the step grows to this many times the size of the largest.
CHUNK_STEP_PER_WEIGHT = 4
# It grows to at most this many bytes.
MAX_CHUNK_STEP = 6 << 20
# The chunk of a mean is sized so that the backward pass reads this many bytes in all. On 2 cores, five small
# PINNs were level from 3 to 24 MiB, and up to 12% slower at 1.5 MiB.
TRAINING_CHUNK = 7 << 19
# Each chunk also adds to every weight's gradient, so it grows to this many times the size of all weights.
TRAINING_CHUNK_PER_WEIGHT = 9
# It grows to at most this many bytes.
MAX_TRAINING_CHUNK = 64 << 20

# Margins for chunks. These are chosen, and not measured.

# Padding up to this share of a batch is taken to cost less than smaller chunks would.
IDLE_SHARE = 0.04
# A default chunk may take this share of a GPU's memory.
GPU_MEMORY_SHARE = 1 / 4
# A device that does not report its memory is taken to have this many bytes.
UNKNOWN_MEMORY = 8 << 30
# A chunk may take this share of `memory_limit`. The rest is for the caller's own use of the results.
MEMORY_HEADROOM = 0.9
# An estimate of memory is multiplied by this, since the compiler may order the steps worse than we do.
SCHEDULE_MARGIN = 2

# Bounds on what `one_pass` traces. A call that is past one of them is left to autodiff.

# One sample's derivatives of one order have at most this many entries. They are listed, but never computed.
MAX_TENSOR_ENTRIES = 1 << 23
# A field is differentiated by at most this many numbers at once. More are taken to be its weights.
MAX_COORDINATES = 4096
# This is the same bound for the arrays that hold those numbers.
MAX_COORDINATE_ARRAYS = 16
# One array applies an operator to a component at most this many times.
MAX_OPERATORS_READ = 20_000
# A linear step is followed if it multiplies the number of terms by at most this factor.
MAX_TERM_GROWTH = 4
# It is also followed if it leaves at most this many terms.
FREE_TERMS = 256

# The cost of what `one_pass` emits.

# `one_pass` takes up to this many runs of positions by slices. Beyond that, it uses a gather. `derivatives`
# has the same bound for the rows that an array of operators reads.
MAX_SLICED_RUNS = 8
# A pass may take this many times the operations of nested autodiff and still be as fast, since it is fused.
PASS_ADVANTAGE = 1.4
