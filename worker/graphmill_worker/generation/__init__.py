"""Generation: many sequences advance together, a token at a step, over one paged cache.

`engine` is the place to start. A step is: schedule, run the graph, draw.
"""
