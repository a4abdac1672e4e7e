"""Connections, statements, transactions and rows. It decides nothing about scheduling."""
