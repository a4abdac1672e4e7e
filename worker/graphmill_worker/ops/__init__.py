"""The single-op manager, which runs one operator without a graph, and its plug-ins."""
