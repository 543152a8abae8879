"""Uses of a trained model: recommendations, explanations and exported embeddings."""
