"""Every limit that the docs or an error message state."""

from typing import NamedTuple

# One call of an engine
PAGE_SIZE = 32  # tokens
PREFILL_CHUNK = 128  # tokens
MAX_TREE_NODES = 512
MAX_ROWS = PREFILL_CHUNK + MAX_TREE_NODES  # also bounds a call's moves, and a sequence's tail
MAX_SEQUENCES = 64


class CallLimits(NamedTuple):
    """The back end chooses them. The numbers above are the CPU's, and a small GPU's."""

    prefill_chunk: int
    tree_nodes: int  # of all trees together
    sequences: int

    @property
    def rows(self) -> int:
        return self.prefill_chunk + self.tree_nodes


SMALL_CALLS = CallLimits(PREFILL_CHUNK, MAX_TREE_NODES, MAX_SEQUENCES)
LARGE_CALLS, LARGE_GPU_BYTES = CallLimits(1024, 1024, 256), 15 * 10**9

# A tree that a GPU grows by itself
GROWN_CHILDREN, MAX_GROWN_NODES = 4, 64

# A model with recurrent layers. Its room for each of these grows with the pages of its cache.
PAGES_PER_SEQUENCE, LEAST_SEQUENCES = 8, 2  # that run at once
PAGES_PER_SNAPSHOT, LEAST_SNAPSHOTS, MAX_SNAPSHOTS = 16, 4, 32
NODES_PER_PAGE, LEAST_NODES = 4, 64  # of all trees together

# A request
MAX_TEMPERATURE = 1000
MAX_PENALTY = 100
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_CHARACTERS_PER_TOKEN = 256  # far above real text; a longer prompt is refused untokenized
MAX_MESSAGES, MAX_MESSAGE_DEPTH = 10_000, 32
SHORT_PROMPT_CHARACTERS = 1 << 16  # a longer prompt is tokenized in turn, and off an event loop
MAX_SALT_LENGTH = 1024
MAX_TREE_CHARACTERS = 4096
MAX_AUTO_DEPTH = 20
MAX_LOGIT_BIAS, MAX_LISTED_TOKENS = 100, 1024
MAX_JSON_CHARACTERS = 1 << 18  # of a schema, a grammar, the tools, or a template's variables
MAX_TOOLS = 128
MAX_CALL_DEPTH = 64  # of the values in a call that is not JSON
MAX_GRAMMARS = 32  # that stay compiled
GRAMMAR_SECONDS, MAX_GRAMMAR_BYTES = 5, 96 << 20  # for the process that tries one
QUICK_GRAMMAR_SECONDS = 0.25  # one that needs longer makes way, and waits with the other slow ones
MASK_SECONDS = 0.05  # in one step; then a request's tree grows no further

# A draft head
MAX_BLOCK_SIZE = 64
MARKOV_CANDIDATES = 256  # the best tokens of a position, among which DSpark's bias chooses

# A prompt file
MAX_PROMPT_FILE_BYTES = 256 << 20
MAX_TITLE_ROWS = 10  # above a table's header

# One client's share of a step, while there are others
LEAST_SHARE_ROWS = 16
MAX_SHARED_TREE_DEPTH = 6  # of a fixed tree, each of whose levels takes a draft model's call

# A loaded model
MAX_THREADS = 256
MAX_CACHE_TOKENS = 1 << 24
GPU_CACHE_SHARE = 0.75  # by default, of the memory that the weights and buffers leave
PREFIX_CACHE_TOKENS = 8192  # by default, so that a long context does not fill with old prompts
SUFFIX_INDEX_TOKENS = 1 << 16  # of earlier requests, for each tenant
MAX_TENANTS = 16  # whose history the drafters remember
MAX_BUDGET_TREE_NODES = 256  # under a host memory budget; each costs a row of logits and of cache
MAX_MANIFEST_BYTES = 64 << 20

# The cache of bundles
HUB_LOOKUP_SECONDS = 3  # for the commit of a branch or tag; then the cached bundle goes on
RECOMPILE_RETRY_HOURS = 24  # before a compile that failed to replace a bundle is tried again

# Several processes
MAX_RANKS = 1024
RENDEZVOUS_SECONDS = 120
HEARTBEAT_TIMEOUT_SECONDS = 20

# The kernels
HEAD_SIZE_STEP, MAX_HEAD_SIZE = 16, 512
CUDA_HEAD_SIZES = (64, 96, 128, 256)
MAX_DRAWN_TOKENS = 1 << 19  # of a vocabulary from which a GPU samples
MIN_COMPUTE_CAPABILITY = (8, 0)
MIN_FP8_CAPABILITY = (8, 9)
MIN_TENSORRT_VERSION = (10, 3)

# A compile's own measure of its quality
QUALITY_TOKENS = 160
MAX_KL_DIVERGENCE = 0.015  # in nats. Above it, a default type is cured
FP16_HEADROOM = 2  # another text may bring values this many times larger than those seen

# Importing an ONNX file
MAX_ONNX_BYTES = 2 << 30  # protobuf's limit; external data does not count
DEFAULT_ONNX_CONTEXT, MAX_ONNX_CONTEXT = 4096, 1 << 20
MAX_MASK_LENGTH = 4352  # past Mistral's window; a mask takes the square of this
MAX_PROOF_WINDOW = 1024

# Tuning
MIN_TUNING_PROMPTS = 32
MAX_TUNING_TOKENS = 2048  # of a prompt and its answer; later ones are left out
MAX_TUNED_DRAFTERS, MAX_EPOCHS = 16, 1000

# The servers
DEFAULT_MAX_QUEUE = 256
MAX_CHOICES = 64
MAX_REPLY_TOKENS = 1 << 19  # of all choices, with their echoes and each token's alternatives
MAX_EXCHANGES = 4096  # that a request with no salt can go on from
MAX_BODY_BYTES, BODY_SECONDS = 8 << 20, 60
MAX_BODY_VALUES = 1 << 18  # strings, numbers, lists and objects
SMALL_BODY_BYTES, MAX_LARGE_BODIES = 1 << 16, 8  # the most larger ones that are read at once
MAX_CONNECTIONS, IDLE_SECONDS = 2048, 10
MAX_PARAMETER_BYTES = 1 << 20  # of Triton's sampling parameters
SHUTDOWN_SECONDS = 600  # for running requests; a client that never reads cannot hold it longer
