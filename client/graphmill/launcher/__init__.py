"""Runs Graphmill on this box, for `graphmill.local` and `graphmill up`."""
