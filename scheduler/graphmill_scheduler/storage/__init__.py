"""Blobs' bytes, in a folder or a bucket, kept in step with the database's record of them."""
