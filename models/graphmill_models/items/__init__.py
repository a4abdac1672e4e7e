"""Raw items, such as a text or an image: how they travel, and what a graph and a job say of them.

Nothing here opens an item, so the scheduler may use it all. The opening is done in `codecs`.
"""
