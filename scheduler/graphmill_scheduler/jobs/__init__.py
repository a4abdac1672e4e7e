"""The life of a job, from submit to result. `transitions` alone changes its status."""
