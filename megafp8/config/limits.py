"""The largest sizes that flags may ask for. Each is far above real use; past it a run would spin or overflow."""

MAX_NUMBER = 1e38  # Any number in a flag. Kernels take theirs in FP32, which ends soon after.

MAX_LAYERS = 2048
MAX_WIDTH = 2**22  # The hidden size, a head's and the MLP's.
MAX_HEADS = 2**14
MAX_EXPERTS = 1024  # A kernel holds a token's scores in one warp's registers.
MAX_TOPK = 32  # Experts that a token goes to.
MAX_VOCABULARY = 2**31 - 1  # Token files hold ids in 32 bits.
MAX_TOKENS = 2**25  # Of a sample, or a microbatch.
MAX_POSITIONS = 2**31 - 1  # Learned ones, or those of a window. Attention's libraries take 32 bits.
MAX_AMAX_HISTORY = 2**20
MAX_NEWTON_SCHULZ_STEPS = 1000

MAX_RANKS = 2**18
MAX_LOCAL_RANKS = 256  # That `megafp8 train` starts.
MAX_STAGES = 2 * MAX_LAYERS  # Of a pipeline, virtual ones included.

MAX_BATCH = 2**30  # Samples in a step.
MAX_PASSES = 2**20  # Microbatches in a step, times the pipeline's stages. The schedule lists every one.
MAX_BATCH_SIZES = 100_000  # That a ramp goes through.
MAX_STEPS = 10**12
MAX_SAMPLES = 10**15

MAX_CONFIG_BYTES = 2**21
MAX_CONFIG_VALUES = 50_000  # In a YAML file, keys included.

MAX_TIMEOUT_MINUTES = 10**8  # Libraries count nanoseconds in 64 bits.
