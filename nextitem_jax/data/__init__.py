"""From files to packed batches: readers, `Interactions`, splits, packing and chunks."""
