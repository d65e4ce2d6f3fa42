"""The numbers that steer the heuristics. None changes a result. What differs between devices is in `DeviceProfile`.

Those about speed were measured on Hopper with `tests/benchmarks/kernels.py --sweep`.
"""

# Primitives.
VISIBLE_FACTOR = 8  # a symbol keeps this factor outside, where the algebra can see that vectors divide it
MAX_CAT = 16  # a longer cat becomes a tree of them, which bounds the buffers that one primitive reads
MOST_PICKS, LONGEST_FOR_PICKS = 10, 4096  # of a topk that is one reduction for each result, over a row in registers
LONGEST_SORT = 64  # of a sort by comparing all pairs; at 48, that took at most half the time of torch's stable sort
PICKED_SHARE = 0.5  # of a row; for more, torch's topk picks and then sorts, each as slowly as one sort

# Scatters.
SHORT_SCATTER = 8  # up to this many positions in a row, each element compares itself with them all
ATOMIC_TARGETS = 1024  # for each multiprocessor: a smaller target of atomics gets copies, up to so many elements,
ATOMICS_EACH = 16  # as long as each element still gets this many values
ATOMIC_CROWD = 1024  # values for each element that pay for the copies even in a small scatter
ATOMIC_RUN = 128  # adjacent positions that go to the same copy, so that a warp can still merge equal ones
RUN_PIECE = 32  # the most terms in one loop over a run of equal positions; each waits for its own load
SPARSE_SCATTER = 4  # 16-bit sums sort their positions if the target has this many times the values,
SORTED_KEY = 48  # this many elements for each position to sort,
SORT_WAVES = 4  # and beyond that enough elements for this many blocks on each multiprocessor, which pays for the sort

# Following memory's order.
GRAIN_SHARE = 4  # less than this share of a value is minor: a cache serves such an operand, or such a rereading
TRAILS, LONGEST_TRAIL = 4, 32  # the operands followed, and through how many views; these keep planning linear
LARGE_FOR_GRAIN = 32  # order matters if this many times the elements would give each multiprocessor a block's worth
SHORT_STRIDE = 4  # with steps up to this long, neighbouring threads still share sectors
LONGEST_STRIDE = 16  # up to this one, a thread loads whole vectors, of which its other loads may use the rest
TILED_ROWS = 32  # for each multiprocessor, the fewest with which a reduction can afford to work in tiles
NARROW_RUN, NARROW_LOAD = 64, 8  # in bytes: a reduction's run that is shorter, or allows only narrower vectors,
RUNS_FOLDED = 32  # is left for a second step, if the first still folds this many runs

# Stages. The first two keep planning linear, Python's stack shallow and kernels' arguments few.
MAX_DEPTH = 48  # of the primitives inlined into one stage
MAX_LEAVES = 32  # the inputs and stages that it reads
MAX_USES = 6  # a value wanted at more indices is stored, so diamonds cannot double the work; unless it is cheap:
INLINED_CODE = 768  # all its copies take no more instructions than this,
ROUND_TRIP = 48  # and repeat no more for each element than storing and loading it would take the time of
SHARED_WORK = 4  # round trips that repeating a costly value must cost for it to be stored, as its uses may yet fuse
SHORT_AXIS = 16  # a reduction of up to this many terms is written out as an expression
COSTLY_INSTRUCTIONS = 20  # about what a division, a square root or a transcendental function takes to run
COMPLEX_INSTRUCTIONS = 300  # and such a function of a complex number
FAR_READ = 700  # instructions that could run in the time of one read at random from a table that no cache holds
NEAR_READ = 128  # and from one that the last cache does hold
LAUNCH_INSTRUCTIONS = 4  # a launch costs as much as this many for each of a block's elements on each multiprocessor
LONE_NUMBER_SHARE = 2  # times that, for a single number, which a thread works out once for all its elements

# Segments and launches. The bounds are for the sake of compile time, and of the limit on a kernel's arguments.
MAX_SIZE = 600  # primitives in one segment
MAX_BUFFERS = 64  # of a segment
LAUNCH_SIZE, LAUNCH_BUFFERS = 1200, 256  # of segments side by side, each of which compiles by itself
MAX_REDUCTIONS = 12
MAX_COLUMN_FOLDS = 4  # each keeps a total in registers for every column of a thread
NEIGHBOURS = 8  # the latest segments, or launches, that a newcomer may join; more would not plan in linear time
NEUTRAL_BLOCK = 256  # any schedule does about as well in blocks up to this size as in its own
LARGE_WAVES = 2  # a part fills the device if it has more blocks than this for each multiprocessor,
LARGE_SHARE = 8  # and this many times its elements would give each a block's worth

# Code size, in instructions. Compile time grows faster: 64 unrolled elements of 16 sines each take NVRTC a minute.
CODE_BUDGET = 4096  # takes NVRTC about a second, and fits the instruction cache
COMPLEX_CALLS = 10  # of functions of a ComplexFloat use up that budget
INDEX_CHECK, LOAD, DIVISION_BY_CONSTANT = 50, 4, 2
DIVISION_BY_SYMBOL = 20  # as with 64-bit indices, which have no reciprocal
DEEPEST_DIVISION = 8  # that NVRTC sees through; its time can double with each that is nested in another
DOUBLE_FACTOR = 3  # how much longer a library function is in Double

# Matmuls of 16-bit floats, whose rows are padded to whole vectors.
PADDED_SIDE = 256  # with a shorter side, copying the matrices would take as long as multiplying them slowly
PADDED_PRODUCTS = 2**30  # fewer take too little time to pay for another launch

# Attention. A fused kernel takes as long over a tiny head as over a whole tile: 17 ns, and 60 ns backward.
MANY_HEADS = 4096  # pay for the dozen launches of plain matmuls,
TINY_HEAD, TINY_HEAD_BACKWARD = 512, 2048  # which are faster up to this many elements of queries and keys in each
WIDE_HEAD = 1024  # one block walks a head's whole width: at 32,768, that takes ten times as long as plain matmuls

# Autotuning.
TUNED_SEGMENTS = 8  # of a plan, the largest; each takes a dozen compiles
TUNED_CHARACTERS = 400_000  # of source, about 10 seconds of NVRTC; no further segment is tuned after so many
WORTH_SWITCHING = 0.98  # of the default's time; a smaller gain may be noise
TIMINGS = 7  # of each candidate, of which the median counts

# Estimates of a segment's cost, in bytes that memory would move meanwhile; fitted to the times of 3,600 plans.
LINE = 128  # bytes
LINE_READ, LINE_WRITTEN = 10, 66  # for each instruction that touches it; a store goes on to the last cache
INSTRUCTION, THREAD = 1.5, 9  # for each instruction that a warp runs, and each thread that is started
HALF_BUSY_THREADS = 290  # with no more for each multiprocessor, a kernel takes twice as long
WASTEFUL = 1.2  # lines that cost this many times the memory get a segment reviewed
WHOLE_LINES = 0.5  # of the memory's cost, the most that whole lines take; counting the rest twice picks faster plans
CLEARLY_CHEAPER = 0.8  # estimates are off by about a quarter, so a smaller gain may be none
REVIEW_EFFORT = 2500  # scalars in all the alternatives that one plan tries; each takes up to a millisecond

# Every schedule.
BUSY_THREADS = 1024  # keep one multiprocessor's memory pipeline busy
SMALL_BLOCK = 128  # as fast as any, and leaves the fewest threads idle in the last wave
USUAL_BLOCK = 256  # where threads fill the device, half as many blocks are started sooner
ROOMY_BLOCK = 512  # two fit a multiprocessor with 64 registers a thread, so one loads while the other computes
TINY_SEGMENT = 256  # while one block has a thread for each element, that is as fast as any vector, and compiles sooner
SHORT_ROW = 256  # a row up to this long wastes too many lanes on its ends to be worth vectors that do not divide it
SHORT_RUN = 48  # takes its place where the alternative is to load a large operand element by element
RANGE_BITS = 4  # sizes that change share a schedule within ranges that end at powers of 16
STORED_RUN = 28  # bytes; where each thread stores more side by side, an instruction touches too many cache lines
BYTES_IN_FLIGHT = 192  # of an unrolled loop's loads; more would not fit in registers
CACHED_ROWS = 64  # a load that moves on by less than an element a row, over this many, is served by a cache
MANY_CLUSTERS = 16  # so many, on an operand of one row's size, either repeat it or each take only a sliver

# Pointwise and tiled schedules.
SPARE_THREADS = 8  # with this many times the busy threads, each takes several vectors, to overlap its own loads
MANY_LOADS = 16  # with more, a segment too small to fill the device gives each thread one element
MANY_SHIFTS = 8  # with more operands that jump at odd intervals, elements of four bytes or more go one by one
STRIDED_BYTES = 128  # the most that a vector of strided loads may span
STEP_ELEMENTS = 4  # the least that it then takes
TILED_BYTES = 16  # for each busy thread; a smaller transposed operand is served by a cache
FETCH = 64  # bytes; a read that misses the last cache brings in two sectors
CACHE_SHARE = 4  # memory stays in the last cache for sure only until this share of its size has gone through it
TILED_SIDE = 8  # a thread takes all of a side that is shorter
TILE_ROWS = 4  # the fewest that a thread takes, so that its transposed loads are vectors
TURNED_SHARE = 4  # with this many times the bytes of the rest, transposed loads set a tile's shape
TILE_THREADS = 8  # side by side, with vectors of four or more, or full ones: a cache line of each row
SEAM_BYTES = 256  # of each row in a tile, where rows start inside sectors

# Inner schedules.
INNER_UNROLL = 4
SHORT_FOR_EDGES = 64  # takes the place of `SHORT_ROW` where edges cost little, or narrower vectors cost much
THREAD_BYTES = 64  # what a thread loads ahead: enough to hide memory's latency, and to spread the cost of combining
THREAD_ELEMENTS = 32  # and no more elements than this, as each becomes a Float in a register
BAND_ELEMENTS = 8  # the columns of a thread that goes down a band
FITTED_ELEMENTS = 16  # of a thread in a short row of changing length, so that the shortest still has several
ROOMY_BYTES = 160  # what a thread of a roomy block can hold, beside the registers that it works in
OVERFILL = 1.25  # this much more for each thread is still not worth twice the threads
FEWEST_ROW_THREADS = 8  # they read two sectors at once
TINY_ROW = 1 << RANGE_BITS  # where the first range of a changing length ends
SHARED_BLOCKS = 3  # that should fit a multiprocessor's shared memory with their rows
CLUSTER_WAVES = 4  # a cluster splits rows until each multiprocessor has this many blocks
REGISTER_BYTES = 192 * 1024  # three quarters of a multiprocessor's; rows that take more would spill
CRAMPED_BYTES = 96  # a thread of a large block that holds more would keep a second block out

# Outer schedules.
OUTER_UNROLL = 8
SECTOR = 32  # the least that memory moves at once, in bytes
SMALL_READ = 4  # takes its place in a segment too small to fill the device, where more blocks matter more
SECTOR_THREADS = 8  # side by side are enough, even if they read less: idle multiprocessors would cost more
COLUMN_BYTES = 256  # a block reads two cache lines of each column
SHORT_COLUMN = 64  # up to this length, more blocks do not pay for narrower reads
THREAD_COLUMNS = 4  # the fewest for each thread, or combining would outweigh loading
COSTLY_UNROLLED = 64  # code that allows no more elements is bound by arithmetic, so its blocks must spread evenly
TILE_ELEMENTS = 32  # of a thread's tile of rows and columns; more would not fit in registers
ROW_BYTES = 32  # the least that a thread loads where it takes several short rows whole
OUTER_WAVES = 4  # of busy threads; past it, a row gets fewer threads, and vectors and smaller blocks pay
IDLE_SHARE = 4  # an inner schedule takes over if this many times the blocks would still leave multiprocessors idle,
IDLE_BLOCKS = 2  # and each has more than this many times `block_elements`
SCAN_ROWS = 32  # a scan gives each row one thread if this many times the rows would fill the device

# Cutting reductions and scans into pieces.
OUTER_ROWS, FEWEST_OUTER_ROWS = 128, 16  # that one block covers when adjacent threads sit on adjacent rows
UNKEYED_ROWS = 8  # a row within this share of `block_elements` stays in registers, where an argmax needs no keys
SHORTEST_ONE_PASS = 64  # over fewer terms, putting each piece right costs more accuracy than a sum is allowed
PIECES_A_BLOCK = 8  # a piece is this share of `block_elements`, which one block holds in registers
PLAIN_TERM = 16  # instructions; a term that takes a multiple of them counts as so many terms
PIECE_WAVES = 32  # many more blocks than fit at once keep the last ones from running alone for long
OUTER_PIECE_WAVES = 8
CACHED_PIECE = 4  # times the shortest outer piece, for one that is read twice: the second reading comes from a cache
SCAN_SPREAD = 8  # a scan is cut sooner if this many times its rows would still leave threads or blocks idle:
SCAN_BLOCKS = 4  # an outer one from this many times `block_elements` in all, an inner one from this share of them
SCAN_BALANCE = 4  # its pieces are at least this share of the row's square root, so that their totals are few
SHORTEST_BAND = 4  # shorter ones write nearly as many totals as they read elements
MOST_BANDS = 32  # for each multiprocessor; more would only add to the totals that a second launch reads
SMALL_FOR_BANDS = 6  # one launch does both sums if this many times the elements would not fill the device
WIDEST_BAND = 16  # in blocks; odd narrow rows, which are loaded element by element, get `OVERFILL` of one
BAND_FILL, CLUSTERED_BAND_FILL = 31 / 32, 7 / 8  # a few blocks that start late would double the time
SIBLINGS = 4  # with this many long reductions of different tensors, pieces that share launches beat clusters
