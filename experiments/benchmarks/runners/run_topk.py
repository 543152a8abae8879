"""Times exact top-k search in torch and in implicit."""

import torch
from harness import SETTINGS, TOP_K, Measurements, make_random_vectors, serve_tasks, time_repeatedly
from implicit.cpu.topk import topk

_QUERIES_PER_BLOCK = 256


def time_top_k() -> Measurements:
    """Times the top k of random vectors, in the library that the model setting names."""
    queries, keys = make_random_vectors()
    if SETTINGS["model"] == "implicit":
        return time_repeatedly(lambda: topk(keys, queries, TOP_K))
    key_tensor = torch.from_numpy(keys)

    def search_blocks() -> list[object]:
        blocks = torch.from_numpy(queries).split(_QUERIES_PER_BLOCK)
        return [torch.topk(block @ key_tensor.T, TOP_K) for block in blocks]

    return time_repeatedly(search_blocks)


if __name__ == "__main__":
    serve_tasks(time_top_k)
