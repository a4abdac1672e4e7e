"""From a text or an image to a graph's inputs, and from its outputs to an answer.

Workers run this code on raw items, and clients in `encode` and `decode`. A codec is made from data
alone: a recipe, and the files that the recipe names by hash. The scheduler never imports it.
"""
