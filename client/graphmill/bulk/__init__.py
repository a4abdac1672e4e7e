"""A batch run: a file through a model, as a group of jobs that any process can collect."""
