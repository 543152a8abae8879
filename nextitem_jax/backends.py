"""The one table of sizes that differ by JAX backend."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class BackendProfile:
    """Block sizes for one kind of device. They change speed and memory, and never a result.

    Attributes:
        encode_block_positions: the maximum number of packed positions that one call encodes.
        rank_tile_size: the maximum number of users, and of items, in a tile of `target_ranks`.
        top_k_tile_users: the maximum number of users in a tile of `top_k`.
        top_k_tile_scores: the maximum number of scores in a tile of `top_k`.
    """

    encode_block_positions: int
    rank_tile_size: int
    top_k_tile_users: int
    top_k_tile_scores: int


# A CPU is fastest with blocks that stay in its cache. An accelerator needs few, large blocks.
CPU_PROFILE = BackendProfile(
    encode_block_positions=2**12, rank_tile_size=1024, top_k_tile_users=256, top_k_tile_scores=2**22
)
ACCELERATOR_PROFILE = BackendProfile(
    encode_block_positions=2**17, rank_tile_size=8192, top_k_tile_users=2048, top_k_tile_scores=2**27
)


def get_backend_profile() -> BackendProfile:
    """Returns the profile of JAX's default backend."""
    return CPU_PROFILE if jax.default_backend() == "cpu" else ACCELERATOR_PROFILE
