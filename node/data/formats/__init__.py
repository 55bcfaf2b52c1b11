"""Rows out of tables, JSON and Parquet. Anything wrong with a file is a ValueError."""
