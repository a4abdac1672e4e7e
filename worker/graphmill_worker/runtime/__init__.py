"""The names that plug-ins import, which stay here wherever their code lives."""
