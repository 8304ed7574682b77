"""Batching rules: each decides which frames make the next batch of a consumer."""
