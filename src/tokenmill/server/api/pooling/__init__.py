"""The routes that embed, rerank and classify, in each dialect that has them."""
