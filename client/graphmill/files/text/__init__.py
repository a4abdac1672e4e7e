"""Files of text, with a row a line or a record: CSV, TSV, JSON and plain lines."""
