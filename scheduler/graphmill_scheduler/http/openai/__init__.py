"""OpenAI's API, with Cohere's reranking beside it. A model is a graph that takes raw items."""
