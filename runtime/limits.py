"""Every limit that the docs or an error message state."""

from typing import NamedTuple

# One call of an engine
PAGE_SIZE = 32  # A KV cache page holds this many tokens.
PREFILL_CHUNK = 128  # A step prefills at most this many tokens.
MAX_TREE_NODES = 512
MAX_ROWS = PREFILL_CHUNK + MAX_TREE_NODES  # It also bounds a call's moves and a sequence's tail.
MAX_SEQUENCES = 64


class CallLimits(NamedTuple):
    """The most that one engine call takes. The constants above are for a CPU or a small GPU."""

    prefill_chunk: int
    tree_nodes: int  # This is for all trees together.
    sequences: int

    @property
    def rows(self) -> int:
        return self.prefill_chunk + self.tree_nodes


SMALL_CALLS = CallLimits(PREFILL_CHUNK, MAX_TREE_NODES, MAX_SEQUENCES)
LARGE_CALLS, LARGE_GPU_BYTES = CallLimits(1024, 1024, 256), 15 * 10**9

# A tree that a GPU grows by itself. Its nodes include the root.
GROWN_CHILDREN, MAX_GROWN_NODES, MAX_GROWN_MODELS = 4, 64, 4

# Recurrent layers: the numbers of sequences, snapshots and tree nodes grow with the cache's pages.
PAGES_PER_SEQUENCE, LEAST_SEQUENCES = 8, 2
PAGES_PER_SNAPSHOT, LEAST_SNAPSHOTS, MAX_SNAPSHOTS = 16, 4, 32
NODES_PER_PAGE, LEAST_NODES = 4, 64  # These are for all trees together.

# A request
MAX_TEMPERATURE = 1000
MAX_PENALTY = 100
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_CHARACTERS_PER_TOKEN = 256  # A prompt with more is refused without tokenizing it.
MAX_MESSAGES, MAX_MESSAGE_DEPTH = 10_000, 32
SHORT_PROMPT_CHARACTERS = 1 << 16  # Longer prompts are tokenized singly, off the event loop.
MAX_SALT_LENGTH = 1024
MAX_TREE_CHARACTERS = 4096
MAX_AUTO_DEPTH = 20
MAX_LOGIT_BIAS, MAX_LISTED_TOKENS = 100, 1024
MAX_JSON_CHARACTERS = 1 << 18  # For a schema, a grammar, the tools or a template's variables.
MAX_TOOLS = 128
MAX_CALL_DEPTH = 64  # How deeply the values of a tool call may nest, if it is not JSON.
MAX_GRAMMARS = 32  # This many stay compiled.
GRAMMAR_SECONDS, MAX_GRAMMAR_BYTES = 5, 96 << 20  # These bound a grammar's trial compile.
QUICK_GRAMMAR_SECONDS = 0.25  # A grammar that needs longer moves to the slow queue.
MAX_QUOTED_CHARACTERS = 1 << 15  # `lookup` also knows this much of a chat as a call would quote it.
MASK_SECONDS = 0.05  # Once a step's grammar masks have taken this long, the tree stops growing.

# Images
MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 20 << 20, 1 << 26
MAX_IMAGES = 32  # This is for one prompt, with all its earlier messages.
MAX_PATCHES = 8192  # The encoder reads at most this many at once. It bounds an image's resolution.
MAX_LOOKAHEAD = 512  # If an image's tokens see each other, it has at most this many.
ENCODED_TOKENS = 4096  # The latest tiles' embeddings are kept, up to this many tokens.

# A draft model
MAX_DRAFT_PROMPT = 2048  # On a CPU, it reads only the start and the end of a longer prompt.
MAX_CATCH_UP = 512  # It prefills at most this many tokens at a time, so that no step stalls.

# A draft head
MAX_BLOCK_SIZE = 64
MTP_TOKENS = 32_768  # By default, a multi-token prediction head scores only this many tokens.
MARKOV_CANDIDATES = 256  # DSpark's bias chooses among this many top tokens of a position.

# A prompt file
MAX_PROMPT_FILE_BYTES = 256 << 20
MAX_TITLE_ROWS = 10  # This many rows may stand above a table's header.

# One client's share of a step, while there are others
LEAST_SHARE_ROWS = 16
MAX_SHARED_TREE_DEPTH = 6  # Each level of a fixed tree costs a call of the draft model.

# A loaded model
MAX_THREADS = 256
MAX_CACHE_TOKENS = 1 << 24
GPU_CACHE_SHARE = 0.75  # The default KV cache takes this share of the free memory.
PREFIX_CACHE_TOKENS = 8192  # The default bound, so that old prompts do not fill a long context.
DEFAULT_PREFIX_CACHE_SIZE = "10GB"  # This is on the disk.
DISK_BUFFER_BYTES = 32 << 20  # This much is copied for the disk after a step, or else one page.
SUFFIX_INDEX_TOKENS = 1 << 16  # The suffix drafter indexes this many tokens for each tenant.
MAX_TENANTS = 16  # The drafters remember the history of this many tenants.
MAX_BUDGET_TREE_NODES = 256  # It applies under a memory budget, where each node's logits count.
MAX_MANIFEST_BYTES = 64 << 20

# The cache of bundles
HUB_LOOKUP_SECONDS = 3  # If the hub takes longer to resolve a branch, the cached bundle is used.
RECOMPILE_RETRY_HOURS = 24  # A compile that failed to replace a bundle waits this long.

# Several processes
MAX_RANKS = 1024
RENDEZVOUS_SECONDS = 120
HEARTBEAT_TIMEOUT_SECONDS = 20

# The kernels
HEAD_SIZE_STEP, MAX_HEAD_SIZE = 16, 512
CUDA_WIDTH_STEP = 8  # The hidden size and each MLP's size must be a multiple of this.
MAX_CUDA_EXPERTS, MAX_CUDA_TAPS, MAX_CUDA_DELTA_SIZE = 1024, 8, 256
MAX_DRAWN_TOKENS = 1 << 19  # The largest vocabulary from which a GPU samples.
SHAPED_ROWS_AT_ONCE = 64  # A GPU applies penalties and masks to this many rows of logits at a time.
MIN_COMPUTE_CAPABILITY = (8, 0)
MIN_FP8_CAPABILITY = (8, 9)
MIN_TENSORRT_VERSION = (10, 3)

# A compile's own measure of its quality
QUALITY_TOKENS = 160
MAX_KL_DIVERGENCE = 0.015  # In nats. Above it, the compiler corrects a default weight type.
MAX_KL_OF_KEPT_GRIDS = 0.05  # The same, while a CPU keeps the integers of Q4_K, Q4_1 or AWQ.
FP16_HEADROOM = 2  # Another text may give activations this many times larger than those seen.

# Importing an ONNX file
MAX_ONNX_BYTES = 2 << 30  # This is protobuf's limit. External data does not count.
DEFAULT_ONNX_CONTEXT, MAX_ONNX_CONTEXT = 4096, 1 << 20
MAX_MASK_LENGTH = 4352  # It exceeds Mistral's window. A mask's memory is the square of this.
MAX_PROOF_WINDOW = 1024

# Tuning
MIN_TUNING_PROMPTS = 32
MAX_TUNING_TOKENS = 2048  # Later tokens of a prompt and its answer are left out.
MAX_TUNED_DRAFTERS, MAX_EPOCHS = 16, 1000

# The servers
DEFAULT_MAX_QUEUE = 256
MAX_CHOICES = 64
MAX_REPLY_TOKENS = 1 << 19  # This counts all choices, their echoes and their top logprobs.
MAX_EXCHANGES = 4096  # A request with no salt can continue any of this many latest exchanges.
MAX_BODY_BYTES, BODY_SECONDS = 8 << 20, 60
MAX_IMAGE_BODY_BYTES = 32 << 20  # This is the limit instead, if the model sees images.
MAX_BODY_VALUES = 1 << 18  # Each string, number, list and object is one value.
SMALL_BODY_BYTES, MAX_LARGE_BODIES = 1 << 16, 8  # Only so many larger bodies are read at once.
MAX_CONNECTIONS, IDLE_SECONDS = 2048, 10
MAX_LOGGED_NAMES = 256  # The log names this many ignored fields and types of tools.
MAX_MARKDOWN_CHARACTERS, MAX_MARKDOWN_DEPTH = 1 << 15, 32  # The chat page shows more as plain text.
MAX_REQUEST_ID_LENGTH = 128
MAX_PARAMETER_BYTES = 1 << 20  # This bounds Triton's sampling parameters.
SHUTDOWN_SECONDS = 600  # A shutdown waits this long for running requests.
