"""How much is kept so that a replay can be trusted, which plans count and the tape carries out."""

# A tensor from outside is copied if it is no more than this share of what is made from it.
COPIED_SHARE = 1 / 8
COPIED_SHARE_IN_BUDGET = 1 / 64
ALWAYS_COPIED = 256  # bytes
GPU_FINGERPRINT = 512  # bytes, which are the least that its allocator gives
RANDOM_STATE = 5056  # the bytes of a generator's state, which a random op keeps for its replay


def copied_share(is_frugal: bool) -> float:
    return COPIED_SHARE_IN_BUDGET if is_frugal else COPIED_SHARE


def sample_size(elements: int) -> int:
    return min(elements, 64, max(4, elements // 256))


def is_copied(nbytes: int, made_bytes: int, share: float) -> bool:
    return nbytes <= max(ALWAYS_COPIED, share * made_bytes)


def tolerance_for(dtype: str) -> float:
    """How far a replay may be off. A GPU may multiply float32 with the precision of float16."""
    real = {"complex64": "float32", "complex32": "float16"}.get(dtype, dtype)
    return {"float32": 2e-3, "float16": 8e-3, "bfloat16": 6e-2}.get(real, 1e-6)
